"""What a sidecar needs in order to be one replica of many."""

"""The gRPC port that apps connect to: what a handler sees of a call, and the two servers."""

"""What every part of Perdure shares: wire messages, manifests, clock, metrics."""

"""Perdure's speed, measured beside a sidecar that stores nothing. Run `python -m benchmarks`."""

"""Skips time for tests. Nothing here runs without `--skip-time`."""

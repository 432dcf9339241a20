"""Finds the sidecar that a command talks to: on this machine, at an address, or in a pod."""

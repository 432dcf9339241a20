"""Payloads on their way to storage and back: encryption, then offload."""

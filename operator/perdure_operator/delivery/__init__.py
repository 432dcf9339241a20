"""Gives each sidecar its identity and its manifests."""

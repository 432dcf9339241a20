"""Gives annotated pods their sidecar."""

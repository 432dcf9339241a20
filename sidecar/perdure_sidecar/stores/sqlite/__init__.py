"""Workflow state in one SQLite file, for an app with a single sidecar."""

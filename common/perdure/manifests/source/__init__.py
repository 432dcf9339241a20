"""Finds manifests and parses their YAML, keeping the line number of every value."""

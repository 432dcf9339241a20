"""Validates manifests against the schema and each other, and reports problems by line."""

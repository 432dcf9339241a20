"""Reads the rows of a Dapr state store, and never writes to it."""

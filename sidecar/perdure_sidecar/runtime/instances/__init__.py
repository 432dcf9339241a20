"""Reads and commits instances, and tells those who wait for them."""

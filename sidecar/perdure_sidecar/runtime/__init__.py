"""Drives the core: commits its decisions, then does what the stored state owes."""

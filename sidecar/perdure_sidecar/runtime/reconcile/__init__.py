"""Starts whatever an instance's stored state owes, after a commit and after any failure."""

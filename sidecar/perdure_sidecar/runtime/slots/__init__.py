"""Keeps the workflows that are started and unfinished within each `maxRunning`."""

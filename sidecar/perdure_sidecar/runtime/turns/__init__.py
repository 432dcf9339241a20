"""Runs each instance's turns on a worker, one at a time, and commits their results."""

"""Matches waiting turns and activities to workers, within the concurrency limits."""

"""Writes the reminders that make the scheduler wake an instance."""

"""Reminders and placement for sidecars."""

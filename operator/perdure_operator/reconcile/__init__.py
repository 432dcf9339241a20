"""Follows Configurations, and says in their status what is in effect."""

"""Delivers the commands that instances have stored for each other."""

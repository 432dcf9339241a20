"""Pydantic models of Components and Configurations. They do no I/O."""

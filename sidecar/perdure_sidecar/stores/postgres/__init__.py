"""Workflow state in PostgreSQL, shared by any number of replicas and apps."""

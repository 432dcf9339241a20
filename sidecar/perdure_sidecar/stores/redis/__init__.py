"""Workflow state in Redis, shared by any number of replicas and apps."""

"""Reads the cluster's WorkflowAccessPolicies, and publishes whether each is in effect."""

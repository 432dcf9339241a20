"""The process that Dapr Workflow SDKs connect to."""

"""The gRPC and HTTP servers that apps call."""

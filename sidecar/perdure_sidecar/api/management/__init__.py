"""The management API: find workflows, learn why one is stuck, and act on it."""

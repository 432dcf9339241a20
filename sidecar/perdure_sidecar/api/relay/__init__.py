"""Passes every call that is not about workflows to a daprd, so that the app keeps one address."""

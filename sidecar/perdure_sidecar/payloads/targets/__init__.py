"""The places that hold offloaded payloads."""

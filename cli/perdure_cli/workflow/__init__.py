"""`perdure workflow`, a client of the management API."""

"""Every decision about an instance, as pure functions: no I/O, no clock, no randomness."""

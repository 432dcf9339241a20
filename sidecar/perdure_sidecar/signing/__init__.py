"""History signing: the key, the digests of an instance, and the store that applies both."""

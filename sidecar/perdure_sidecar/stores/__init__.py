"""State stores: one protocol, one contract suite."""

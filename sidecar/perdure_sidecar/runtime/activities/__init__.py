"""Takes each scheduled activity to an outcome that is committed exactly once."""

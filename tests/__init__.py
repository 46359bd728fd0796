"""A package, so that one of the same name among a machine's own cannot take its place."""

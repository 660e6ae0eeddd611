"""Types and pure helpers that belong to no feature."""

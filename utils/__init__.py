"""I/O helpers that belong to no feature."""

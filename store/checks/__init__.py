"""Checks and their readings."""

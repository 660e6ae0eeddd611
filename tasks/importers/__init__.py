"""Reads another tool's export, and validates the tables converted from it."""

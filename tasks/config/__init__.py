"""Resolves and validates the configuration, and generates its schema."""

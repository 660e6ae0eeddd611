"""The hub's data models and pure functions."""

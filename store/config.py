"""Stored state of configuration reloading."""

from .database.key_value import StateKey

CONFIG_ERROR = StateKey("config/rejected", str)
"""The validation error of `pulse.toml`, while Pulse keeps running on the last valid configuration."""

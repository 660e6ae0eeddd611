"""The configuration in pulse.toml."""

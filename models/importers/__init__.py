"""Converts the monitors of Gatus, Uptime Kuma and Healthchecks to tables of `pulse.toml`."""

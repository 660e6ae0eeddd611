"""Schedules the checks, probes them and records their results."""

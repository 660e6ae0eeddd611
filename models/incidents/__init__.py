"""Incidents and their state transitions."""

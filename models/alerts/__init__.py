"""Alerts, from a confirmed state change to a triage decision."""

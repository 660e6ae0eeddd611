"""Alerts received from other tools."""

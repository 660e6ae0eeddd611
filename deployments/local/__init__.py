"""Pulse on one machine."""

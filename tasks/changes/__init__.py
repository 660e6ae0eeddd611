"""Detects and records changes to the monitored systems."""

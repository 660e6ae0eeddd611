"""Collects the evidence about the cause of a failure."""

"""Snapshots of a monitored system, and the rules that derive changes from two of them."""

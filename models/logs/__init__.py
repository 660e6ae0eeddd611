"""Parses log lines into records, groups them into patterns, and decides which to notify."""

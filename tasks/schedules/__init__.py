"""Schedules, scheduled tasks and digests."""

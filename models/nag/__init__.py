"""Commitments and their reminders."""

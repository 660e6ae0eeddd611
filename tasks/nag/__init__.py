"""Commitments and their reminders. This package makes no LLM calls."""

"""Scoring of signals, escalation decisions, and training from labels."""

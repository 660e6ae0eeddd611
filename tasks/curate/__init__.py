"""Summarizes finished Claude Code transcripts as linked notes."""

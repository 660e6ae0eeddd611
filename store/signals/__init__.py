"""Signals from files, memory and the clock."""

"""Runs flows in threads of this process."""

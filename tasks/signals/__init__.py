"""The signal sources: files, memory and the clock."""

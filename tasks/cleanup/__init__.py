"""Measures the caches of developer tools, and deletes unused files from those in `cleanup.delete`."""

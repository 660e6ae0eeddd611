"""The briefing's items, and their classification and formatting."""

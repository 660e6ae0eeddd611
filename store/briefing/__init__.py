"""The briefing's tables and state keys."""

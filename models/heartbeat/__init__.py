"""The LLM heartbeat."""

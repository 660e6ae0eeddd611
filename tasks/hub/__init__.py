"""Processes inbound peer messages as signals for modules and as requests for the LLM."""

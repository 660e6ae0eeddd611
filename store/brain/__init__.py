"""LLM calls, diagnoses and the budget."""

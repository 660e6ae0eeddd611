"""LLM calls: conversations, evidence, tools, diagnoses and the budget."""

"""The queries that the LLM tools share with `tasks/operations/`, which they cannot import."""

"""The weekly audit. It only reads and proposes changes, and never calls the LLM."""

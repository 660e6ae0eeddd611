"""The heartbeat: the LLM reviews the checks on a schedule, and notifies only if it has a finding."""

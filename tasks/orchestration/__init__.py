"""Access to the Prefect API."""

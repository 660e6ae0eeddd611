"""Background services that start flow runs or child processes."""

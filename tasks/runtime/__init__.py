"""The runtime context and its worker threads."""

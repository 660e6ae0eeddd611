"""The status page and `/metrics`: thin adapters over `tasks/operations`."""

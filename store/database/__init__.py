"""Connections, transactions, migrations and backups."""

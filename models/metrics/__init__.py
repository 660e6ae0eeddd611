"""Metric history, uptime and anomaly detection."""

"""Samples, rollups and the state of the anomaly detectors."""

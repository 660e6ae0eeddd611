"""Receives, stores and answers chat messages."""

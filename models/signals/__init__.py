"""Signals, and the rules that reduce file system events to one signal per change."""

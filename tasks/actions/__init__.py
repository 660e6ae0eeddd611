"""Offers, runs and reports actions. Approvals enter through `tasks/operations/actions.py`."""

"""Reads the recorded LLM calls."""

from prefect_pulse.models.brain.calls import ModelCall
from prefect_pulse.store.brain.calls import calls
from prefect_pulse.store.database.schema import load_all


def list_calls(db):
    """Return all calls, oldest first, including rejected ones."""
    return load_all(db, ModelCall, calls.select().order_by(calls.c.id))

"""LLM state that all processes share."""

from ...models.brain.calls import Reservation
from ...models.brain.model_settings import DEFAULT_MODEL_NAME
from ...models.brain.outages import ModelOutage
from ...models.brain.settings import RecordedSettings
from ..database.key_value import StateKey

OUTAGE = StateKey("brain/outage", ModelOutage)
"""The default model's outage. Those of the other models are further `entries` under the same prefix."""
SETTINGS = StateKey("brain/settings", RecordedSettings)
EXCEEDED_LIMIT = StateKey("brain/limit", str)
"""Identifies the budget limit that blocked the last call for an incident."""
SUBSTITUTES = StateKey("brain/substitutes", dict[str, list[str]])
"""The models that a proxy substituted for the configured one. The key exists once it has responded."""
RESERVATIONS = StateKey("brain/reservations", list[Reservation])
"""The calls in flight. The `calls` table does not distinguish them from calls that reported no usage."""


def get_outage_key(model_name: str) -> StateKey[ModelOutage]:
    suffix = "" if model_name == DEFAULT_MODEL_NAME else f"/{model_name}"
    return StateKey(OUTAGE.entries.prefix + suffix, ModelOutage)

"""State that `cleanup` keeps between runs."""

from ..models.cleanup import CleanupState
from .database.key_value import StateKey

NOTIFIED_STATE = StateKey("cleanup/told", CleanupState)

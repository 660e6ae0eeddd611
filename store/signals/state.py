"""The key-value state of the signal sources."""

from ...models.signals.event import LastTick
from ...models.signals.watch_roots import RootRecord
from ..database.key_value import StateKey, StateMap

LAST_TICK = StateKey("signals/tick", LastTick)
WATCH_ROOTS = StateMap("signals/folders", dict[str, RootRecord])  # by "/HOST", or "" outside a pool
WATCH_PROBLEMS = StateMap("signals/problems/", list[str])  # by host

"""Follows the events that are printed in the terminal and in the monitor run's log."""

from collections.abc import Sequence

from ...models.events import Event
from ...store import Store, events

NOTABLE_EVENT_TYPES = (
    *("alert", "incident", "notice", "watchdog"),
    *("brain", "breaker", "collector.failed", "heartbeat.error", "vault"),
    *("chat.back", "chat.down", "hub", "peer.answered", "peer.declined"),
    *("files", "handler", "label", "scoring"),
    *("config", "prefect", "run", "switch"),
)
MAX_BATCH_SIZE = 100


class EventTail:
    """Starts at the end of the event log."""

    def __init__(self, store: Store, types: Sequence[str] = NOTABLE_EVENT_TYPES) -> None:
        self._store, self._types = store, types
        with store.read_transaction() as db:
            self._last_id = events.get_last_id(db)

    def read_new_events(self) -> list[Event]:
        """Return the events since the last call, limited to the newest `MAX_BATCH_SIZE`."""
        with self._store.read_transaction() as db:
            newest_id = events.get_last_id(db)
            if newest_id == self._last_id:
                return []
            batch = events.find_events(db, types=self._types, after_id=self._last_id, last=MAX_BATCH_SIZE)
        self._last_id = max([newest_id, *(event.id for event in batch)])
        return batch

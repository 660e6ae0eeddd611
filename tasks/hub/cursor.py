"""A stored position in the hub's messages. One thread advances it, in the transaction that handles them."""

from dataclasses import dataclass
from datetime import datetime

from ...models.hub.inbound_message import PeerMessage
from ...models.hub.peer_access import MAX_REQUEST_AGE
from ...store import Db
from ...store.hub import inbound_messages, messages

POLL_INTERVAL_S = 1.0
"""The hub is a separate process, so its commits must be polled for."""
BATCH_SIZE, BATCH_INTERVAL_S = 500, 0.1
"""Short transactions with gaps in between, so that a burst of messages does not block checks."""


@dataclass(frozen=True)
class HubMessageCursor:
    name: str

    def read_batch(self, db: Db, now: datetime, type: str | None = None) -> tuple[list[PeerMessage], int]:
        """Return the next messages and the last serial scanned. The first read skips stale messages.

        Call it in a read transaction: with busy threads, fetching rows would block writers.
        """
        if (position := inbound_messages.CURSORS.get(db, self.name)) is None:
            position = inbound_messages.get_serial_before(db, now - MAX_REQUEST_AGE)
        return inbound_messages.list_received_after(db, position, BATCH_SIZE, type)

    def is_behind(self, db: Db) -> bool:
        position = inbound_messages.CURSORS.get(db, self.name)
        return position is None or position < messages.get_latest_serial(db)

    def advance_to(self, db: Db, serial: int) -> float:
        """Store `serial` as the position, and return the seconds until the next poll."""
        inbound_messages.CURSORS.put(db, self.name, serial)
        return BATCH_INTERVAL_S if messages.get_latest_serial(db) > serial else POLL_INTERVAL_S

"""The budget reservations of the LLM calls in flight. A blocked call waits for them to settle."""

import time
from datetime import datetime, timedelta

from ...models.brain.calls import ModelCall, Reservation
from ...models.common.times import get_utc_now
from ...store import Db, Store
from ...store.brain import state

POLL_INTERVAL_S = 0.2


def list_reservations(db: Db, now: datetime) -> list[Reservation]:
    """Return the reservations in flight. Those of a process that died expire with the call's timeout."""
    return [item for item in state.RESERVATIONS.get(db) or () if item.started_at <= now < item.expires_at]


def add_reservation(db: Db, call: ModelCall, timeout: timedelta) -> None:
    if call.usd:
        reservation = Reservation(
            call_id=call.id,
            usd=call.usd,
            routine=call.routine,
            started_at=call.started_at,
            expires_at=call.started_at + timeout,
        )
        state.RESERVATIONS.put(db, [*list_reservations(db, call.started_at), reservation])


def remove_reservation(db: Db, call: ModelCall) -> None:
    reservations = list_reservations(db, get_utc_now())
    state.RESERVATIONS.put(db, [item for item in reservations if item.call_id != call.id])


def wait_for_settlement(store: Store, reservations: list[Reservation], deadline_s: float) -> None:
    """Block until one of `reservations` settles or expires, or `time.monotonic()` reaches `deadline_s`."""
    while (remaining_s := deadline_s - time.monotonic()) > 0:
        time.sleep(min(POLL_INTERVAL_S, remaining_s))
        with store.read_transaction() as db:
            current = list_reservations(db, get_utc_now())
        if any(item not in current for item in reservations):
            return

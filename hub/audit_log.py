"""Appends audit records from the database to `pulse-audit.jsonl`, outside the delivery path."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ..models.common.times import SECOND
from ..models.hub.audit_log import HubAuditCursor
from ..models.hub.envelope import BROADCAST_ADDRESS, HubDeliveryState
from ..store import Db, Store
from ..store.hub import messages

MAX_FILE_BYTES = 10 << 20
BACKUP_COUNT = 5
QUEUED_GRACE_PERIOD = 2 * SECOND
"""A message that is delivered within this period is logged once, without a `queued` line."""

_BATCH_SIZE = 2000


class HubAuditLog:
    """The cursor is saved after the lines are written, so a crash can duplicate lines but not lose them."""

    def __init__(self, store: Store, file: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
        self._store, self._file, self._max_bytes = store, file, max_bytes

    def write_pending(self, now: datetime) -> None:
        while True:
            with self._store.read_transaction() as db:
                cursor = messages.AUDIT_CURSOR.get(db) or HubAuditCursor()
                lines = [*_iter_outcome_lines(db, cursor), *_iter_new_lines(db, cursor, now)]
            if not lines:
                return
            self._append_text("".join(lines))
            with self._store.write_transaction() as db:
                messages.AUDIT_CURSOR.put(db, cursor)
            if len(lines) < _BATCH_SIZE:
                return

    def _append_text(self, text: str) -> None:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        size = self._file.stat().st_size if self._file.is_file() else 0
        if size and size + len(text) > self._max_bytes:
            self._rotate_files()
        with open(self._file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(text.encode())

    def _rotate_files(self) -> None:
        files = [self._file, *(Path(f"{self._file}.{age}") for age in range(1, BACKUP_COUNT + 1))]
        for age in reversed(range(BACKUP_COUNT)):
            with suppress(FileNotFoundError):
                files[age].replace(files[age + 1])


def _iter_outcome_lines(db: Db, cursor: HubAuditCursor) -> Iterator[str]:
    """Yield the outcomes of messages that were logged as `queued`. Each peer's queue drains in order."""
    for peer, first in list(cursor.first_queued.items()):
        records = messages.iter_sent_records(db, peer, first, cursor.last_serial, _BATCH_SIZE + 1)
        for index, record in enumerate(records):
            if record.state == HubDeliveryState.QUEUED or index == _BATCH_SIZE:
                cursor.first_queued[peer] = record.id
                break
            if record.was_queued:
                yield record.format_outcome()
        else:
            del cursor.first_queued[peer]


def _iter_new_lines(db: Db, cursor: HubAuditCursor, now: datetime) -> Iterator[str]:
    for record in messages.iter_audit_records(db, cursor.last_serial, _BATCH_SIZE):
        is_queued = record.state == HubDeliveryState.QUEUED
        is_outgoing = record.state != HubDeliveryState.RECEIVED
        if is_queued and abs(now - record.created_at) < QUEUED_GRACE_PERIOD:
            return
        cursor.last_serial = record.id
        if is_outgoing and record.is_round and record.recipient == BROADCAST_ADDRESS:
            yield record.format_broadcast()
        if is_queued or (record.was_queued and record.peer in cursor.first_queued):
            cursor.first_queued.setdefault(record.peer, record.id)
            yield record.format_queued()
        else:
            yield record.format_outcome()

"""Batched message writes for the running hub, and queries for its delivery queues and audit log."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...models.common.masking import mask_secrets
from ...models.common.times import get_utc_now
from ...models.hub.audit_log import HubAuditCursor, HubAuditRecord
from ...models.hub.envelope import Envelope, HubDeliveryState, MessageDirection, MessageRecord
from ..database.connection import Db, Store, StoreError
from ..database.key_value import StateKey
from ..database.schema import build_insert
from .tables import conversations, messages

AUDIT_CURSOR = StateKey("hub/trail", HubAuditCursor)
PAGE_ROWS, PAGE_BYTES = 256, 2**20
_SQLITE_BUSY = 5
_m = messages.c
_ENVELOPE_IF_RECEIVED = sa.case((_m.state == HubDeliveryState.RECEIVED.value, _m.envelope), else_="")
_SELECT_RECORDS = (
    sa.select(*(_ENVELOPE_IF_RECEIVED if name == "envelope" else _m[name] for name in HubAuditRecord._fields))
    .where(_m.state != HubDeliveryState.IMPORTED.value)
    .order_by(_m.id)
    .execution_options(yield_per=64)
)


class DatabaseBusyError(StoreError):
    """Another writer holds the database lock."""


class BacklogStats(NamedTuple):
    message_count: int = 0
    size_bytes: int = 0
    latest_serial: int = 0


def _to_sql_literal(text: str) -> sa.ColumnElement[str]:
    """Return `text` as an inline literal: the planner does not use a partial index for a bind parameter."""
    return sa.literal_column(f"'{text}'", sa.String)


class _PreparedStatement:
    """Compiled once and run on the driver's cursor, at a tenth of the cost of `Connection.execute`."""

    def __init__(self, statement: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        order: list[str] | None = getattr(compiled, "positiontup", None)
        self._sql = str(compiled)
        self._to_parameters: Callable[[dict[str, Any]], Any] = itemgetter(*order) if order else dict

    def fetch_one(self, cursor: Any, values: dict[str, Any]) -> Any:
        cursor.execute(self._sql, self._to_parameters(values))
        return cursor.fetchone()

    def execute_many(self, cursor: Any, rows: Iterable[dict[str, Any]]) -> None:
        cursor.executemany(self._sql, map(self._to_parameters, rows))


class MessageBatchWriter:
    """Stores any number of messages and state updates in one commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sqlite: Any = None
        if store.dialect.name == "sqlite":
            self._sqlite = store.open_raw_connection()
            self._sqlite.execute("PRAGMA busy_timeout=0")
            # A commit survives a process crash immediately, and a power loss after the next checkpoint.
            self._sqlite.execute("PRAGMA synchronous=NORMAL")
            # `run_checkpoint` runs off the event loop. This only bounds the WAL under sustained load.
            self._sqlite.execute("PRAGMA wal_autocheckpoint=16000")
        with store.read_transaction() as db:
            self._insert, self._select_existing, self._touch_conversation, self._update_state = (
                _PreparedStatement(statement, store.dialect) for statement in _build_statements(db)
            )

    @property
    def is_blocking(self) -> bool:
        """Whether `commit_batch` waits for the network or a lock, instead of raising `DatabaseBusyError`."""
        return self._sqlite is None

    def commit_batch(self, entries: Sequence[MessageRecord], updates: Sequence[MessageRecord]) -> None:
        now = _format_timestamp(get_utc_now())
        with self._open_transaction() as cursor:
            if updates:
                self._update_state.execute_many(cursor, (_build_update(entry, now) for entry in updates))
            touched: dict[str, dict[str, Any]] = {}
            for entry in entries:
                row = _build_row(entry, now)
                if inserted := self._insert.fetch_one(cursor, row):
                    entry.serial = inserted[0]
                    if entry.envelope.conversation_id:
                        touched.setdefault(entry.envelope.conversation_id, row)
                else:
                    state, text = self._select_existing.fetch_one(cursor, row)
                    entry.serial, entry.state = 0, HubDeliveryState(state)
                    entry.envelope = Envelope.from_json(text)
            if touched:
                self._touch_conversation.execute_many(cursor, touched.values())

    def run_checkpoint(self) -> None:
        """Flush committed data to disk. It blocks no writer, and is safe to call from any thread."""
        if self._sqlite:
            with self._store.read_transaction() as db:
                db.rollback()
                db.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        if self._sqlite:
            self._sqlite.close()

    @contextmanager
    def _open_transaction(self) -> Generator[Any]:
        try:
            if self._sqlite is None:
                with self._store.write_transaction() as db:
                    yield db.connection.cursor()
            else:
                with self._sqlite:
                    yield self._sqlite.execute("BEGIN IMMEDIATE")
        except self._store.dialect.loaded_dbapi.Error as error:
            is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == _SQLITE_BUSY
            error_type = DatabaseBusyError if is_busy else StoreError
            raise error_type(f"the database failed: {mask_secrets(str(error))}") from error


def _build_statements(db: Db) -> list[sa.ClauseElement]:
    """Return the statements that insert a message, find a duplicate, touch a conversation and set a state."""

    def to_param(name: str) -> sa.BindParameter[Any]:
        return sa.bindparam(name)

    identity = [_m.message_id, _m.peer, _m.direction]
    values = {column.name: to_param(column.name) for column in _m if column.name not in ("id", "settled_at")}
    insert_message = build_insert(db, messages).values(values).on_conflict_do_nothing(index_elements=identity)
    status, now, active = conversations.c.status, to_param("created_at"), _to_sql_literal("active")
    new_status = sa.case((status == _to_sql_literal("parked"), status), else_=active)
    changes = {"updated_at": now, "status": new_status}
    insert_conversation = build_insert(db, conversations).values(
        id=to_param("conversation_id"), type=to_param("type"), status=active, created_at=now, updated_at=now
    )
    return [
        insert_message.returning(_m.id),
        sa.select(_m.state, _m.envelope).where(*(column == to_param(column.name) for column in identity)),
        insert_conversation.on_conflict_do_update(index_elements=[conversations.c.id], set_=changes),
        messages.update()
        .where(_m.id == to_param("serial"))
        .values(state=to_param("new"), settled_at=to_param("at")),
    ]


def _format_timestamp(timestamp: datetime) -> str:
    """Format a UTC `timestamp` as `UtcDateTime` stores it."""
    return timestamp.isoformat(" ", "microseconds")[:-6]


def _build_update(entry: MessageRecord, now: str) -> dict[str, Any]:
    at = _format_timestamp(entry.settled_at) if entry.settled_at else now
    return {"serial": entry.serial, "new": entry.state.value, "at": at}


def _build_row(entry: MessageRecord, now: str) -> dict[str, Any]:
    envelope = entry.envelope
    return {
        "message_id": envelope.id,
        "conversation_id": envelope.conversation_id,
        "direction": entry.direction.value,
        "peer": entry.peer,
        "is_round": entry.is_round,
        "sender": envelope.sender,
        "recipient": entry.recipient,
        "type": envelope.type,
        "state": entry.state.value,
        "created_at": now,
        "envelope": envelope.text,
    }


def _match_peer_state(peer: str, state: HubDeliveryState) -> sa.ColumnElement[bool]:
    return sa.and_(_m.peer == peer, _m.state == _to_sql_literal(state))


def get_backlog(db: Db, peer: str, state: HubDeliveryState = HubDeliveryState.QUEUED) -> BacklogStats:
    totals = sa.func.count(), sa.func.sum(sa.func.length(_m.envelope)), sa.func.max(_m.id)
    row = db.execute(sa.select(*totals).where(_match_peer_state(peer, state))).one()
    return BacklogStats(*(value or 0 for value in row))


def list_queued(db: Db, peer: str, after: int) -> list[MessageRecord]:
    state = HubDeliveryState.QUEUED
    return [
        MessageRecord(Envelope.from_json(text), MessageDirection.OUT, peer, state, peer, serial=serial)
        for serial, text in _read_page(db, _match_peer_state(peer, state), _m.id > after)
    ]


def resolve_hooked(db: Db, peer: str, state: HubDeliveryState) -> BacklogStats:
    """Set `state` on all `hooked` messages of `peer`, and return their totals."""
    hooked = get_backlog(db, peer, HubDeliveryState.HOOKED)
    db.execute(messages.update().where(_match_peer_state(peer, HubDeliveryState.HOOKED)).values(state=state))
    return hooked


def list_received(db: Db, after: int, through: int) -> list[tuple[int, str]]:
    """Return the serial and envelope of the next page of inbound messages."""
    return _read_page(db, _m.state == HubDeliveryState.RECEIVED, _m.id > after, _m.id <= through)


def get_latest_serial(db: Db) -> int:
    return db.scalar(sa.select(sa.func.max(_m.id))) or 0


def get_delivery_states(db: Db, message_id: str) -> dict[str, HubDeliveryState]:
    conditions = _m.message_id == message_id, _m.direction == MessageDirection.OUT
    rows = db.execute(sa.select(_m.peer, _m.state).where(*conditions))
    return {peer: HubDeliveryState(state) for peer, state in rows}


def _read_page(db: Db, *conditions: sa.ColumnElement[bool]) -> list[tuple[int, str]]:
    query = sa.select(_m.id, _m.envelope).where(*conditions).order_by(_m.id)
    page: list[tuple[int, str]] = []
    size = 0
    with db.execute(query.limit(PAGE_ROWS).execution_options(yield_per=16)) as rows:
        for serial, text in rows:
            page.append((serial, text))
            if (size := size + len(text)) >= PAGE_BYTES:
                break
    return page


def iter_audit_records(db: Db, last: int, limit: int) -> Iterator[HubAuditRecord]:
    return _iter_records(db, _SELECT_RECORDS.where(_m.id > last).limit(limit))


def iter_sent_records(db: Db, peer: str, first: int, last: int, limit: int) -> Iterator[HubAuditRecord]:
    conditions = _m.peer == peer, _m.direction == MessageDirection.OUT.value
    return _iter_records(db, _SELECT_RECORDS.where(_m.id.between(first, last), *conditions).limit(limit))


def _iter_records(db: Db, query: sa.Executable) -> Iterator[HubAuditRecord]:
    with db.execute(query) as rows:
        yield from map(HubAuditRecord._make, rows)

"""Conversation storage. The rounds of a conversation are rows of `hub_messages`."""

from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ...models.hub.conversations import (
    Conversation,
    ConversationImportState,
    ConversationListQuery,
    ConversationRound,
    ConversationState,
)
from ...models.hub.envelope import (
    Envelope,
    HubDeliveryState,
    InvalidMessageError,
    MessageDirection,
    decode_json,
    is_valid_id,
)
from ..database.connection import Db
from ..database.key_value import StateKey
from ..database.schema import upsert_rows
from .tables import conversations, messages

IMPORT_STATE = StateKey("hub/imported", ConversationImportState)
_c, _m = conversations.c, messages.c
_OWN_COLUMNS = {column.name for column in _c} - {"id"}
_MAX_BIND_PARAMETERS = 5000
_get_unique_key = itemgetter("message_id", "peer", "direction")


def load_conversations(db: Db, ids: Sequence[str], agent: str) -> list[Conversation]:
    """Return the existing conversations in the order of `ids`, with participants and round counts."""
    names: dict[str, list[str]] = {key: [] for key in ids}
    counts = dict.fromkeys(ids, 0)
    is_imported = (_m.state == HubDeliveryState.IMPORTED.value).label("is_imported")
    group_columns = _m.conversation_id, _m.sender, _m.peer, is_imported
    query = sa.select(*group_columns, sa.func.count().filter(_m.is_round)).where(_m.conversation_id.in_(ids))
    query = query.group_by(*group_columns).order_by(sa.func.min(_m.id))
    for key, sender, peer, imported, round_count in db.execute(query):
        counts[key] += round_count
        names[key] += [] if imported else [sender, peer, agent]

    by_id: dict[str, Conversation] = {}
    for row in db.execute(conversations.select().where(_c.id.in_(ids))).mappings():
        key = row["id"]
        members = [name for name in dict.fromkeys([*(row["participants"] or ()), *names[key]]) if name]
        derived = {"conversation_id": key, "participants": members, "round_count": counts[key]}
        by_id[key] = Conversation.model_validate({**row, **derived})
    return [by_id[key] for key in ids if key in by_id]


def get_conversation(db: Db, conversation_id: str, agent: str) -> Conversation | None:
    ids = [conversation_id] if is_valid_id(conversation_id) else []
    return next(iter(load_conversations(db, ids, agent)), None)


def load_import_state(db: Db, directory: Path) -> ConversationImportState:
    """Return the state of the hub's last import, or an empty state if it read another directory."""
    stored, empty = IMPORT_STATE.get(db), ConversationImportState(folder=ascii(str(directory)))
    return stored if stored and stored.folder == empty.folder else empty


def save_conversations(db: Db, changed: Sequence[Conversation]) -> None:
    """Upsert the conversations, without their rounds."""
    rows = [
        item.model_dump(include=_OWN_COLUMNS, by_alias=False)
        | {"id": item.conversation_id, "status": item.status.value, "updated_at": item.last_changed_at}
        for item in changed
    ]
    upsert_rows(db, conversations, rows)


def list_page_ids(db: Db, page: ConversationListQuery) -> tuple[list[str], int]:
    """Return the ids on `page`, most recently changed first, and the total on all pages."""
    condition = _c.status == page.status.value if page.status else sa.true()
    query = sa.select(_c.id).where(condition).order_by(_c.updated_at.desc(), _c.id.desc())
    total = db.scalar(sa.select(sa.func.count()).select_from(conversations).where(condition))
    return list(db.scalars(query.limit(page.limit).offset(page.offset))), total or 0


def load_rounds(
    db: Db, conversation_id: str, after: int = 0, max_bytes: int | None = None
) -> tuple[list[ConversationRound], int]:
    """Return the rounds after round number `after`, until they reach `max_bytes`, and their size in bytes."""
    query = sa.select(_m.recipient, _m.envelope).where(_m.conversation_id == conversation_id, _m.is_round)
    result: list[ConversationRound] = []
    size = 0
    with db.execute(query.order_by(_m.id).offset(after).execution_options(yield_per=32)) as rows:
        for number, (recipient, text) in enumerate(rows, after + 1):
            if max_bytes is not None and size >= max_bytes:
                break
            size += len(text)
            fields = decode_json(text) | {"round": number, "to": recipient}
            result.append(ConversationRound.model_validate(fields))
    return result, size


class RoundImporter:
    """Collects the rounds of many conversations, to insert them with one statement."""

    def __init__(self, db: Db, message_ids: Sequence[str], agent: str) -> None:
        self._db, self._agent = db, agent
        self._rows: list[dict[str, Any]] = []
        self._known_messages: set[tuple[str, str | None]] = set()
        self._used_keys: set[tuple[str, str, str]] = set()
        query = sa.select(_m.message_id, _m.peer, _m.direction, _m.conversation_id)
        for batch in batched(message_ids, _MAX_BIND_PARAMETERS, strict=False):
            for row in db.execute(query.where(_m.message_id.in_(batch))).mappings():
                self._track_row(dict(row))

    def add_rounds(self, conversation: Conversation, envelopes: Sequence[Envelope]) -> None:
        """Add all missing rounds of `conversation`, or add none and raise `InvalidMessageError`."""
        known = self._known_messages
        new = {item.id: item for item in envelopes if (item.id, item.conversation_id) not in known}
        rows = [self._build_row(envelope, conversation.last_changed_at) for envelope in new.values()]
        for row in rows:
            if _get_unique_key(row) in self._used_keys:
                raise InvalidMessageError(f"the message {row['message_id']} is in another conversation")
        for row in rows:
            self._track_row(row)
        self._rows += rows

    def insert_rounds(self) -> int:
        if self._rows:
            self._db.execute(messages.insert(), self._rows)
        return len(self._rows)

    def _track_row(self, row: dict[str, Any]) -> None:
        self._known_messages.add((row["message_id"], row["conversation_id"]))
        self._used_keys.add(_get_unique_key(row))

    def _build_row(self, envelope: Envelope, created_at: datetime) -> dict[str, Any]:
        is_outgoing = envelope.sender == self._agent
        return {
            "message_id": envelope.id,
            "conversation_id": envelope.conversation_id,
            "direction": (MessageDirection.OUT if is_outgoing else MessageDirection.IN).value,
            "peer": envelope.to if is_outgoing else envelope.sender,
            "is_round": True,
            "sender": envelope.sender,
            "recipient": envelope.to,
            "type": envelope.type,
            "state": HubDeliveryState.IMPORTED.value,
            "created_at": created_at,
            "envelope": envelope.text,
        }


def list_ids_after(db: Db, last_id: str, limit: int, *conditions: sa.ColumnElement[bool]) -> list[str]:
    """Return up to `limit` ids after `last_id`, for keyset pagination."""
    return list(db.scalars(sa.select(_c.id).where(_c.id > last_id, *conditions).order_by(_c.id).limit(limit)))


def list_overdue_ids(db: Db, last_id: str, limit: int, now: datetime, idle_since: datetime) -> list[str]:
    """Return the ids of conversations that are due to resume or to time out."""
    resumes = sa.and_(_c.status == ConversationState.PARKED.value, _c.resume_at <= now)
    times_out = sa.and_(_c.status == ConversationState.ACTIVE.value, _c.updated_at <= idle_since)
    return list_ids_after(db, last_id, limit, resumes | times_out)


def get_next_resume_time(db: Db) -> datetime | None:
    return db.scalar(sa.select(sa.func.min(_c.resume_at)).where(_c.status == ConversationState.PARKED.value))


def _is_stale(before: datetime) -> sa.ColumnElement[bool]:
    has_queued = sa.exists().where(_m.conversation_id == _c.id, _m.state == HubDeliveryState.QUEUED.value)
    return sa.and_(_c.updated_at < before, _c.status != ConversationState.PARKED.value, ~has_queued)


def list_stale_ids(db: Db, last_id: str, limit: int, before: datetime) -> list[str]:
    """Return the ids of conversations idle since `before` that are not parked and have no queued message."""
    return list_ids_after(db, last_id, limit, _is_stale(before))


def purge_conversations(db: Db, ids: Sequence[str], before: datetime) -> int:
    """Delete the conversations in `ids` that are still stale, with their rounds, and return their number."""
    statement = conversations.delete().where(_c.id.in_(ids), _is_stale(before))
    deleted_ids = list(db.scalars(statement.returning(_c.id)))
    db.execute(messages.delete().where(_m.conversation_id.in_(deleted_ids)))
    return len(deleted_ids)


def purge_orphan_messages(db: Db, before: datetime, limit: int) -> int:
    """Delete up to `limit` messages older than `before` that have no conversation."""
    old = sa.select(_m.id).where(_m.conversation_id.is_(None), _m.created_at < before).limit(limit)
    statement = messages.delete().where(_m.id.in_(old), _m.state != HubDeliveryState.QUEUED.value)
    return db.execute(statement).rowcount

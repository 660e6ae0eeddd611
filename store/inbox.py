"""Inbound chat messages, stored before they are acknowledged to the service, and other chat state."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from ..models.chat.inbox import InboxMessage, LastConversation, UnauthorizedUser
from ..models.chat.proposals import Proposal
from .database import row_leases
from .database.connection import Db, publish_on_commit
from .database.key_value import StateKey, StateMap
from .database.schema import UtcDateTime, build_id_column, build_insert, load_all, load_one, metadata, to_row

TOPIC = "inbox"

inbox = sa.Table(
    "inbox",
    metadata,
    build_id_column(),
    sa.Column("key", sa.String, nullable=False, unique=True),
    sa.Column("channel", sa.String, nullable=False),
    sa.Column("address", sa.String, nullable=False),
    sa.Column("event", sa.JSON, nullable=False),
    sa.Column("post_id", sa.String, nullable=False, index=True),
    sa.Column("received_at", UtcDateTime, nullable=False),
    sa.Column("command", sa.JSON(none_as_null=True)),
    sa.Column("thread_key", sa.String, nullable=False, index=True),
    sa.Column("notification_id", sa.BigInteger),
    sa.Column("reply_thread", sa.String, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("answer", sa.Text, nullable=False),
    sa.Column("done_at", UtcDateTime, index=True),
    *row_leases.build_lease_columns(),
    sqlite_autoincrement=True,
)

_PENDING = inbox.c.done_at.is_(None)


def add_message(db: Db, message: InboxMessage) -> bool:
    """Insert `message`. Return False if its key already exists."""
    statement = build_insert(db, inbox).on_conflict_do_nothing(index_elements=["key"]).returning(inbox.c.id)
    publish_on_commit(db, TOPIC)
    return db.scalar(statement, to_row(message) | {"post_id": message.event.post_id}) is not None


def find_by_key(db: Db, key: str) -> InboxMessage | None:
    return load_one(db, InboxMessage, inbox.select().where(inbox.c.key == key))


def find_by_post_id(db: Db, post_id: str, channels: list[str]) -> InboxMessage | None:
    query = inbox.select().where(inbox.c.post_id == post_id, inbox.c.channel.in_(channels))
    return load_one(db, InboxMessage, query.order_by(inbox.c.id.desc()).limit(1))


def get_oldest_pending(db: Db, *, questions: bool) -> InboxMessage | None:
    """Return the oldest pending question, or command if not `questions`. These are two FIFO queues."""
    type_filter = inbox.c.command.is_(None) if questions else inbox.c.command.is_not(None)
    query = inbox.select().where(_PENDING, type_filter)
    return load_one(db, InboxMessage, query.order_by(inbox.c.id).limit(1))


def claim_message(db: Db, message_id: int, now: datetime, lease_duration: timedelta) -> bool:
    """Lease the message and count an attempt. Return False if a live process holds its lease."""
    row_leases.release_dead_leases(db, inbox)
    statement = inbox.update().where(inbox.c.id == message_id, _PENDING, row_leases.is_unclaimed(inbox, now))
    lease = row_leases.build_lease(now, lease_duration)
    return bool(db.execute(statement.values(attempts=inbox.c.attempts + 1, **lease)).rowcount)


def is_pending(db: Db, message_id: int) -> bool:
    return bool(db.scalar(sa.select(sa.exists().where(inbox.c.id == message_id, _PENDING))))


def mark_answered(db: Db, message_id: int, answer: str, now: datetime) -> None:
    values = {"answer": answer, "done_at": now, **row_leases.UNCLAIMED}
    db.execute(inbox.update().where(inbox.c.id == message_id).values(values))


def list_thread_history(
    db: Db, message: InboxMessage, since: datetime | None, limit: int
) -> list[InboxMessage]:
    """Return the last `limit` answered messages before `message` in its thread, oldest first."""
    query = inbox.select().where(inbox.c.thread_key == message.thread_key, inbox.c.id < message.id)
    query = query.where(inbox.c.answer != "")
    if since:
        query = query.where(inbox.c.received_at >= since)
    return load_all(db, InboxMessage, query.order_by(inbox.c.id.desc()).limit(limit))[::-1]


def purge_answered(db: Db, before: datetime) -> int:
    return db.execute(inbox.delete().where(inbox.c.done_at < before)).rowcount


LAST_CONVERSATIONS = StateMap("chat/visit/", LastConversation)
"""By `CHANNEL/USER`."""

UNAUTHORIZED_USERS = StateMap("chat/strangers/", list[UnauthorizedUser])
"""By channel, oldest first."""

LISTENER_ERRORS = StateMap("chat/trouble/", str)
"""The last connection error of each channel's listener, until it reconnects."""

PROPOSALS = StateMap("chat/proposal/", Proposal)
"""By the id in the payload of their buttons."""

RUN_REQUESTS = StateKey("chat/run-requests", dict[str, InboxMessage])
"""By deployment: the `run` commands that are answered and not yet started."""

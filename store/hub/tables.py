"""The hub's tables. Indexes are few, because each one slows every message insert."""

import sqlalchemy as sa

from ..database.schema import UtcDateTime, build_id_column, metadata

_UNSETTLED = sa.text("state = 'queued' OR state = 'hooked'")

messages = sa.Table(
    "hub_messages",
    metadata,
    # Increases in commit order and is never reused, so it serves as a cursor.
    build_id_column(),
    sa.Column("message_id", sa.String, nullable=False),
    sa.Column("conversation_id", sa.String),
    sa.Column("direction", sa.String, nullable=False),
    # A message to several peers has one row per peer, and only the first row is a round.
    sa.Column("peer", sa.String, nullable=False),
    sa.Column("is_round", sa.Boolean, nullable=False),
    sa.Column("sender", sa.String, nullable=False),
    # The original address: a peer, a group or `*`.
    sa.Column("recipient", sa.String, nullable=False),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    # When a message left the queue.
    sa.Column("settled_at", UtcDateTime),
    sa.Column("envelope", sa.Text, nullable=False),
    sa.Index("ix_hub_messages_once", "message_id", "peer", "direction", unique=True),
    sa.Index("ix_hub_messages_conversation", "conversation_id", "id"),
    sa.Index("ix_hub_messages_unsettled", "peer", "state", "id", sqlite_where=_UNSETTLED),
    sqlite_autoincrement=True,
)

conversations = sa.Table(
    "hub_conversations",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    # The participants named at creation. Senders and recipients of its messages are added on load.
    sa.Column("participants", sa.JSON),
    sa.Column("metadata", sa.JSON),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("updated_at", UtcDateTime, nullable=False),
    sa.Column("parked_at", UtcDateTime),
    sa.Column("resume_at", UtcDateTime),
    sa.Column("resume_reason", sa.String),
    sa.Column("resumed_at", UtcDateTime),
    sqlite_with_rowid=False,
)

"""Memories, by namespace and key."""

import sqlalchemy as sa

from ...models.signals.memory import Memory
from ..database.connection import Db
from ..database.schema import UtcDateTime, load_all, load_one, metadata, to_row, upsert_rows

memories = sa.Table(
    "memories",
    metadata,
    sa.Column("namespace", sa.String, primary_key=True),
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
    sa.Column("changed_at", UtcDateTime, nullable=False),
)


def get_memory(db: Db, namespace: str, key: str) -> Memory | None:
    return load_one(db, Memory, memories.select().filter_by(namespace=namespace, key=key))


def find_memories(db: Db, namespace: str | None = None) -> list[Memory]:
    """Return the memories in and below `namespace`, or all if it is None."""
    query = memories.select().order_by(memories.c.namespace, memories.c.key)
    if namespace is not None:
        prefix = namespace.rstrip("/") + "/"
        query = query.where(sa.func.substr(memories.c.namespace + "/", 1, len(prefix)) == prefix)
    return load_all(db, Memory, query)


def put_memory(db: Db, memory: Memory) -> None:
    upsert_rows(db, memories, [to_row(memory)])


def delete_memory(db: Db, namespace: str, key: str) -> None:
    db.execute(memories.delete().filter_by(namespace=namespace, key=key))

"""Hashes of the notes that Pulse wrote to a vault, which distinguish its files from the user's."""

from datetime import datetime

import sqlalchemy as sa

from .database.connection import Db
from .database.schema import UtcDateTime, metadata, upsert_rows

notes = sa.Table(
    "notes",
    metadata,
    sa.Column("vault", sa.String, primary_key=True),
    sa.Column("path", sa.String, primary_key=True),
    sa.Column("digests", sa.JSON, nullable=False),
    sa.Column("written_at", UtcDateTime, nullable=False),
)


def get_digests(db: Db, vault: str, path: str) -> list[str]:
    return db.scalar(sa.select(notes.c.digests).where(notes.c.vault == vault, notes.c.path == path)) or []


def save_digests(db: Db, vault: str, path: str, digests: list[str], now: datetime) -> None:
    upsert_rows(db, notes, [{"vault": vault, "path": path, "digests": digests, "written_at": now}])


def list_paths(db: Db, vault: str) -> list[str]:
    return list(db.scalars(sa.select(notes.c.path).where(notes.c.vault == vault).order_by(notes.c.path)))

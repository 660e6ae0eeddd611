"""Each collector's window for each day, and the record of its runs."""

from datetime import date, datetime

import sqlalchemy as sa

from ...models.briefing.windows import CollectionRecord, CollectorWindow
from ..database.connection import Db
from ..database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata, to_row, upsert_rows

windows = sa.Table(
    "windows",
    metadata,
    sa.Column("collector", sa.String, primary_key=True),
    sa.Column("day", sa.Date, primary_key=True),
    sa.Column("result", sa.String, nullable=False),
    sa.Column("collected_at", UtcDateTime, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("private", sa.Boolean, nullable=False),
    sa.Column("settings_hash", sa.String, nullable=False),
    sa.Column("note", sa.String, nullable=False),
    sa.Column("warnings", sa.JSON, nullable=False),
    sa.Column("items", sa.JSON, nullable=False),
)
collections = sa.Table(
    "collections",
    metadata,
    build_id_column(),
    sa.Column("collector", sa.String, nullable=False, index=True),
    sa.Column("day", sa.Date, nullable=False),
    sa.Column("result", sa.String, nullable=False),
    sa.Column("started_at", UtcDateTime, nullable=False),
    sa.Column("seconds", sa.Float, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("found", sa.Integer, nullable=False),
    sa.Column("private", sa.Boolean, nullable=False),
    sa.Column("digest", sa.String, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
)


def save_window(db: Db, window: CollectorWindow) -> None:
    upsert_rows(db, windows, [window.model_dump()])


def get_window(db: Db, collector: str, day: date) -> CollectorWindow | None:
    query = windows.select().where(windows.c.collector == collector, windows.c.day == day)
    return load_one(db, CollectorWindow, query)


def list_windows(db: Db, collector: str, first_day: date) -> list[CollectorWindow]:
    """Return the windows since `first_day`, oldest first. Their retention is shorter than that of runs."""
    query = windows.select().where(windows.c.collector == collector, windows.c.day >= first_day)
    return load_all(db, CollectorWindow, query.order_by(windows.c.day))


def set_note(db: Db, window: CollectorWindow, note: str) -> None:
    conditions = windows.c.collector == window.collector, windows.c.day == window.day
    db.execute(windows.update().where(*conditions).values(note=note))


def add_run(db: Db, run: CollectionRecord) -> None:
    db.execute(collections.insert(), to_row(run))


def list_runs(db: Db, collector: str, since: datetime) -> list[CollectionRecord]:
    """Return the runs since `since`, oldest first."""
    conditions = collections.c.collector == collector, collections.c.started_at >= since
    return load_all(db, CollectionRecord, collections.select().where(*conditions).order_by(collections.c.id))


def get_last_run(db: Db, collector: str) -> CollectionRecord | None:
    query = collections.select().where(collections.c.collector == collector)
    return load_one(db, CollectionRecord, query.order_by(collections.c.id.desc()).limit(1))


def purge_windows(db: Db, before: datetime) -> int:
    return db.execute(windows.delete().where(windows.c.collected_at < before)).rowcount


def purge_runs(db: Db, before: datetime) -> int:
    return db.execute(collections.delete().where(collections.c.started_at < before)).rowcount

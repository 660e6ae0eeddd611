"""The `diagnoses` table, with one row for each check that a diagnosis covers."""

from datetime import datetime

import sqlalchemy as sa

from ...models.brain.diagnoses import Diagnosis
from ..database.connection import Db
from ..database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata, to_row

diagnoses = sa.Table(
    "diagnoses",
    metadata,
    build_id_column(),
    sa.Column("check", sa.String, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("signature", sa.String, nullable=False, index=True),
    sa.Column("incident_id", sa.BigInteger),
    sa.Index("ix_diagnoses_check_id", "check", "id"),
    sqlite_autoincrement=True,
)


def add_diagnoses(db: Db, *records: Diagnosis) -> None:
    if records:
        db.execute(diagnoses.insert(), [to_row(record) for record in records])


def list_for_check(db: Db, check: str, limit: int) -> list[Diagnosis]:
    """Return the latest diagnoses of `check`, newest first."""
    query = diagnoses.select().where(diagnoses.c.check == check)
    return load_all(db, Diagnosis, query.order_by(diagnoses.c.id.desc()).limit(limit))


def get_latest(db: Db, check: str) -> Diagnosis | None:
    return next(iter(list_for_check(db, check, limit=1)), None)


def find_by_signature(db: Db, signature: str, since: datetime) -> Diagnosis | None:
    """Return the newest diagnosis with `signature`. An empty signature matches nothing."""
    if not signature:
        return None
    query = diagnoses.select().where(diagnoses.c.signature == signature, diagnoses.c.created_at >= since)
    return load_one(db, Diagnosis, query.order_by(diagnoses.c.id.desc()).limit(1))


def purge_diagnoses(db: Db, before: datetime) -> int:
    return db.execute(diagnoses.delete().where(diagnoses.c.created_at < before)).rowcount

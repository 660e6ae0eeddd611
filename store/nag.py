"""The `commitments` table."""

from datetime import datetime

import sqlalchemy as sa

from ..models.nag.commitments import Commitment
from .database.connection import Db, publish_on_commit
from .database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata, to_row

TOPIC = "commitments"

commitments = sa.Table(
    "commitments",
    metadata,
    build_id_column(),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("due_at", UtcDateTime, nullable=False),
    sa.Column("all_day", sa.Boolean, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("channel", sa.String, nullable=False),
    sa.Column("address", sa.String, nullable=False),
    sa.Column("reminded_at", UtcDateTime),
    sa.Column("reminders", sa.Integer, nullable=False),
    sa.Column("snoozed_until", UtcDateTime),
    sa.Column("done_at", UtcDateTime, index=True),
    sqlite_autoincrement=True,
)
_BY_DUE_DATE = commitments.select().order_by(commitments.c.due_at, commitments.c.id)


def save_commitment(db: Db, commitment: Commitment) -> Commitment:
    """Insert or update `commitment`, and return it with its ID."""
    publish_on_commit(db, TOPIC)
    if commitment.id:
        db.execute(commitments.update().where(commitments.c.id == commitment.id), to_row(commitment))
        return commitment
    new_id = db.execute(commitments.insert().returning(commitments.c.id), to_row(commitment)).scalar_one()
    return commitment.model_copy(update={"id": new_id})


def get_commitment(db: Db, commitment_id: int) -> Commitment | None:
    return load_one(db, Commitment, commitments.select().where(commitments.c.id == commitment_id))


def list_open(db: Db) -> list[Commitment]:
    """Return the open commitments, including snoozed ones, by due date."""
    return load_all(db, Commitment, _BY_DUE_DATE.where(commitments.c.done_at.is_(None)))


def list_done(db: Db) -> list[Commitment]:
    return load_all(db, Commitment, _BY_DUE_DATE.where(commitments.c.done_at.is_not(None)))


def purge_done(db: Db, before: datetime) -> int:
    """Delete the commitments that were completed before `before`. Open ones are never deleted."""
    return db.execute(commitments.delete().where(commitments.c.done_at < before)).rowcount

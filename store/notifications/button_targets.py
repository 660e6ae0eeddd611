"""Stores the target of each message that has buttons."""

from datetime import datetime

import sqlalchemy as sa

from ...models.notifications.buttons import ButtonTarget
from ..database.connection import Db
from ..database.schema import UtcDateTime, build_insert, load_one, metadata

button_targets = sa.Table(
    "button_targets",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("alert_ids", sa.JSON, nullable=False),
    sa.Column("incident_ids", sa.JSON, nullable=False),
    sa.Column("log_patterns", sa.JSON, nullable=False),
)


def add_target(db: Db, target: ButtonTarget) -> None:
    """Insert `target` unless it exists. Copies of a message on several channels share one target."""
    db.execute(build_insert(db, button_targets).on_conflict_do_nothing(), target.model_dump())


def get_target(db: Db, target_id: str) -> ButtonTarget | None:
    return load_one(db, ButtonTarget, button_targets.select().where(button_targets.c.id == target_id))


def purge_targets(db: Db, before: datetime) -> int:
    return db.execute(button_targets.delete().where(button_targets.c.created_at < before)).rowcount

"""Labels, which are never purged, and the weights that are derived from them."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from ...models.relevance.escalation import ScoredSignal
from ...models.relevance.scores import TrainingExample
from ...models.signals.event import SignalEvent
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_id_column, metadata, upsert_rows

TOPIC = "labels"

labels = sa.Table(
    "labels",
    metadata,
    build_id_column(),
    sa.Column("module", sa.String, nullable=False),
    sa.Column("signal_id", sa.BigInteger, unique=True),
    sa.Column("example", sa.JSON, nullable=False),
    sa.Column("useful", sa.Boolean, nullable=False),
    sa.Column("prediction_correct", sa.Boolean),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Index("ix_labels_module_id", "module", "id"),
    sqlite_autoincrement=True,  # a module's latest ID must change with every label, also a corrected one
)
weights = sa.Table(
    "weights",
    metadata,
    sa.Column("module", sa.String, primary_key=True),
    sa.Column("last_label_id", sa.BigInteger, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)


def add_label(
    db: Db, module: str, example: TrainingExample, entry: ScoredSignal | None, now: datetime
) -> None:
    """Insert a label. If the signal is stored, `entry` is its row, and its earlier label is replaced."""
    if entry:
        db.execute(labels.delete().where(labels.c.signal_id == entry.id))
    row = {
        "module": module,
        "signal_id": entry and entry.id,
        "example": example,
        "useful": example.useful,
        "prediction_correct": entry.meets_threshold == example.useful if entry and entry.score else None,
        "created_at": now,
    }
    db.execute(labels.insert(), row)
    publish_on_commit(db, TOPIC)


def delete_unlinked_labels(db: Db, module: str, signal: SignalEvent, search_limit: int) -> None:
    """Delete the labels of a `signal` that has no ID, because it was never queued."""
    query = sa.select(labels.c.id, labels.c.example).filter_by(module=module, signal_id=None)
    rows, serialized = db.execute(query.order_by(labels.c.id.desc()).limit(search_limit)), signal.model_dump()
    if matching_ids := [row.id for row in rows if row.example["signal"] == serialized]:
        db.execute(labels.delete().where(labels.c.id.in_(matching_ids)))


def list_latest_ids(db: Db, module: str, limit: int) -> list[int]:
    """Return the IDs of the latest `limit` labels, oldest first."""
    query = sa.select(labels.c.id).where(labels.c.module == module).order_by(labels.c.id.desc())
    return list(db.scalars(query.limit(limit)))[::-1]


def load_examples(db: Db, module: str, from_id: int) -> dict[int, TrainingExample]:
    query = sa.select(labels.c.id, labels.c.example).where(labels.c.module == module, labels.c.id >= from_id)
    return {row.id: TrainingExample.model_validate(row.example) for row in db.execute(query)}


def count_labels(db: Db, module: str) -> tuple[int, int]:
    """Return the numbers of useful and of noise labels."""
    counts = sa.select(sa.func.count().filter(labels.c.useful), sa.func.count().filter(~labels.c.useful))
    useful, noise = db.execute(counts.where(labels.c.module == module)).one()
    return useful, noise


def list_prediction_outcomes(db: Db, module: str, limit: int) -> list[bool]:
    """Return whether the score predicted the label, for the latest `limit` labels, oldest first."""
    is_correct = labels.c.prediction_correct
    query = sa.select(is_correct).where(labels.c.module == module, is_correct.is_not(None))
    return list(db.scalars(query.order_by(labels.c.id.desc()).limit(limit)))[::-1]


def list_stale_modules(db: Db, modules: Collection[str]) -> list[str]:
    """Return the `modules` that have a label newer than their weights."""
    rows = db.execute(sa.select(weights.c.module, weights.c.last_label_id))
    trained = {row.module: row.last_label_id for row in rows}
    return [name for name in modules if max(list_latest_ids(db, name, 1), default=0) > trained.get(name, 0)]


def get_weights(db: Db, module: str) -> bytes:
    return db.scalar(sa.select(weights.c.content).where(weights.c.module == module)) or b""


def put_weights(db: Db, module: str, content: bytes, last_label_id: int) -> None:
    upsert_rows(db, weights, [{"module": module, "last_label_id": last_label_id, "content": content}])


def purge_weights(db: Db, modules: Collection[str]) -> int:
    """Delete the weights of every module that is not in `modules`."""
    return db.execute(weights.delete().where(weights.c.module.not_in(list(modules)))).rowcount

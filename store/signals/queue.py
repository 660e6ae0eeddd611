"""The signal queue. A row is one module's copy of a signal, with its score and its decision."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from ...models.relevance.escalation import Burst, ScoredSignal
from ...models.relevance.scores import Score
from ...models.signals.event import SignalEvent
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata
from ..relevance.labels import labels

TOPIC = "signals"
NO_MODULE = ""
"""The `module` of a signal that matches no module, and is stored only for a program's handlers."""

_WAITING, _HIGH, _SETTLED = "waiting", "high", "settled"

signals = sa.Table(
    "signals",
    metadata,
    build_id_column(),
    sa.Column("module", sa.String, nullable=False),
    sa.Column("location", sa.Text, nullable=False),
    sa.Column("signal", sa.JSON, nullable=False),
    sa.Column("is_copy", sa.Boolean, nullable=False),
    sa.Column("received_at", UtcDateTime, nullable=False),
    sa.Column("stage", sa.String, nullable=False),
    sa.Column("scored_at", UtcDateTime),
    sa.Column("value", sa.Float),
    sa.Column("score", sa.JSON(none_as_null=True)),
    sa.Column("threshold", sa.Float),
    sa.Column("decision_id", sa.BigInteger),
    sa.Index("ix_signals_module_id", "module", "id"),
    sa.Index("ix_signals_stage_module_id", "stage", "module", "id"),
    sqlite_autoincrement=True,
)
_ENTRIES_QUERY = sa.select(signals, labels.c.useful).outerjoin(labels, labels.c.signal_id == signals.c.id)


def add_signals(db: Db, matches: Sequence[tuple[SignalEvent, Sequence[str]]], now: datetime) -> None:
    """Insert one row per signal and matching module."""
    rows = [
        {
            "module": module,
            "location": signal.location,
            "signal": signal,
            "is_copy": index > 0,
            "received_at": now,
            "stage": _SETTLED if module == NO_MODULE else _WAITING,
        }
        for signal, modules in matches
        for index, module in enumerate(modules)
    ]
    if rows:
        db.execute(signals.insert(), rows)
        publish_on_commit(db, TOPIC)


def get_signal(db: Db, signal_id: int) -> ScoredSignal | None:
    return load_one(db, ScoredSignal, _ENTRIES_QUERY.where(signals.c.id == signal_id))


def has_waiting(db: Db, modules: Collection[str]) -> bool:
    return db.scalar(sa.select(signals.c.id).where(_match_stage(_WAITING, *modules)).limit(1)) is not None


def count_waiting(db: Db, modules: Collection[str]) -> int:
    return db.scalar(sa.select(sa.func.count()).where(_match_stage(_WAITING, *modules))) or 0


def list_waiting(db: Db, module: str, limit: int) -> list[ScoredSignal]:
    return _load_entries(db, limit, _match_stage(_WAITING, module))


def list_preceding(db: Db, module: str, signal_id: int, limit: int) -> list[SignalEvent]:
    """Return the module's last `limit` signals before `signal_id`, oldest first."""
    query = sa.select(signals.c.signal).where(signals.c.module == module, signals.c.id < signal_id)
    rows = db.scalars(query.order_by(signals.c.id.desc()).limit(limit))
    return [SignalEvent.model_validate(row) for row in rows][::-1]


def put_scores(db: Db, scores: Mapping[int, Score], threshold: float, now: datetime) -> None:
    """Store `scores` by signal ID, except for signals that another process has already scored."""
    rows: list[dict[str, object]] = []
    for signal_id, score in scores.items():
        stage = _HIGH if score.value >= threshold else _SETTLED
        rows.append({"row": signal_id, "score": score, "value": score.value, "stage": stage})
    unscored = signals.update().where(signals.c.id == sa.bindparam("row"), signals.c.scored_at.is_(None))
    db.execute(unscored.values(threshold=threshold, scored_at=now), rows)


def get_burst(db: Db, module: str) -> Burst | None:
    totals = sa.select(sa.func.count(), sa.func.min(signals.c.scored_at), sa.func.max(signals.c.received_at))
    size, first, last = db.execute(totals.where(_match_stage(_HIGH, module))).one()
    return Burst(size, first, last, has_waiting(db, [module])) if size else None


def list_top_of_burst(db: Db, module: str, limit: int) -> list[ScoredSignal]:
    query = _ENTRIES_QUERY.where(_match_stage(_HIGH, module)).order_by(signals.c.value.desc(), signals.c.id)
    return load_all(db, ScoredSignal, query.limit(limit))


def close_burst(db: Db, module: str, decision_id: int) -> None:
    burst = signals.update().where(_match_stage(_HIGH, module))
    db.execute(burst.values(stage=_SETTLED, decision_id=decision_id))


def list_latest(
    db: Db, limit: int, *, module: str | None = None, locations: Collection[str] = (), missed: bool = False
) -> list[ScoredSignal]:
    """Return the latest signals, newest first. With `missed`, only those below their threshold."""
    module_filter = signals.c.module != NO_MODULE if module is None else signals.c.module == module
    query = _ENTRIES_QUERY.where(module_filter)
    if locations:
        query = query.where(signals.c.location.in_(locations))
    if missed:
        query = query.where(signals.c.value < signals.c.threshold)
    return load_all(db, ScoredSignal, query.order_by(signals.c.id.desc()).limit(limit))


def list_received_after(db: Db, signal_id: int, limit: int) -> list[ScoredSignal]:
    """Return the signals after `signal_id`, each once however many modules match it."""
    return _load_entries(db, limit, signals.c.id > signal_id, ~signals.c.is_copy)


def list_scored_after(db: Db, module: str, signal_id: int, limit: int) -> list[ScoredSignal]:
    """Return the scored signals after `signal_id`. Scoring is in ID order, so a cursor misses none."""
    entries = _load_entries(db, limit, signals.c.module == module, signals.c.id > signal_id)
    return [entry for entry in entries if entry.score]


def get_last_id(db: Db) -> int:
    return db.scalar(sa.select(sa.func.max(signals.c.id))) or 0


def get_scoring_cursors(db: Db) -> dict[str, int]:
    """Return, for each module with unscored signals, the ID that precedes the first of them."""
    query = sa.select(signals.c.module, sa.func.min(signals.c.id)).where(signals.c.stage == _WAITING)
    return {module: first_id - 1 for module, first_id in db.execute(query.group_by(signals.c.module))}


def purge_signals(db: Db, before: datetime, max_rows: int, modules: Collection[str]) -> int:
    """Delete old and excess signals, except those that one of `modules` has yet to score or escalate."""
    is_old, is_excess = signals.c.received_at < before, signals.c.id <= get_last_id(db) - max_rows
    is_expired = (signals.c.stage == _SETTLED) & (is_old | is_excess)
    is_orphaned = is_old & signals.c.module.not_in(list(modules))
    return db.execute(signals.delete().where(is_expired | is_orphaned)).rowcount


def _load_entries(db: Db, limit: int, *conditions: sa.ColumnElement[bool]) -> list[ScoredSignal]:
    return load_all(db, ScoredSignal, _ENTRIES_QUERY.where(*conditions).order_by(signals.c.id).limit(limit))


def _match_stage(stage: str, *modules: str) -> sa.ColumnElement[bool]:
    return sa.and_(signals.c.stage == stage, signals.c.module.in_(modules))

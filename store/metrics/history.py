"""Every sample for 48 hours, five-minute rollups for 30 days, and hourly rollups for `keep`."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import batched
from typing import Any

import sqlalchemy as sa

from ...models.checks.readings import Status
from ...models.common.times import HOUR
from ...models.metrics.history import (
    FIVE_MINUTES,
    MetricRange,
    Rollup,
    Sample,
    Uptime,
    aggregate_rollups,
    floor_time,
    round_metrics,
)
from ..database.connection import Db
from ..database.schema import UtcDateTime, metadata, select_distinct_values, upsert_rows

_BATCH_SIZE = 500
DURATION_COLUMNS = ("up_s", "down_s", "maintenance_s")

check_samples = sa.Table(
    "check_samples",
    metadata,
    sa.Column("check", sa.String, primary_key=True),
    sa.Column("time", UtcDateTime, primary_key=True),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("metrics", sa.JSON, nullable=False),
    sqlite_with_rowid=False,
)


def _declare_rollup_table(name: str) -> sa.Table:
    """The columns are the fields of `Rollup`, in the same order."""
    return sa.Table(
        name,
        metadata,
        sa.Column("check", sa.String, primary_key=True),
        sa.Column("start", UtcDateTime, primary_key=True),
        sa.Column("last_at", UtcDateTime, nullable=False),
        sa.Column("probes", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("worst", sa.String, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("ranges", sa.JSON, nullable=False, server_default="{}"),
        *(sa.Column(name, sa.Float, nullable=False, server_default="0") for name in DURATION_COLUMNS),
        sqlite_with_rowid=False,
    )


check_five_minutes = _declare_rollup_table("check_five_minutes")
check_hours = _declare_rollup_table("check_hours")
_ROLLUP_TABLES = {FIVE_MINUTES: check_five_minutes, HOUR: check_hours}


def add_samples(db: Db, samples: Iterable[Sample]) -> None:
    upsert_rows(db, check_samples, [sample._asdict() for sample in samples])


def list_samples(db: Db, check: str, since: datetime, until: datetime) -> list[Sample]:
    """Return the samples of `check`, oldest first."""
    columns = check_samples.c
    query = sa.select(columns.time, columns.status, columns.metrics).order_by(columns.time)
    rows = db.execute(query.where(columns.check == check, columns.time.between(since, until)))
    return [Sample(check, time, Status(status), metrics) for time, status, metrics in rows]


def merge_rollups(db: Db, rollups: Collection[Rollup]) -> None:
    """Add `rollups`, which each span at most five minutes, to the stored rollups of both resolutions."""
    for step, table in _ROLLUP_TABLES.items():
        for batch in batched(aggregate_rollups(rollups, step), _BATCH_SIZE, strict=False):
            keys = {(rollup.check, rollup.start) for rollup in batch}
            checks, starts = ({key[index] for key in keys} for index in (0, 1))
            candidates = _load_rollups(db, table, table.c.check.in_(checks) & table.c.start.in_(starts))
            stored = [rollup for rollup in candidates if (rollup.check, rollup.start) in keys]
            merged = aggregate_rollups([*stored, *batch], step)
            for rollup in merged:
                rollup.limit_uptime(step)
            upsert_rows(db, table, [_to_row(rollup) for rollup in merged])


def list_rollups(
    db: Db, checks: Collection[str], since: datetime, until: datetime, step: timedelta = HOUR
) -> list[Rollup]:
    """Return the rollups of `checks` that overlap `since` to `until`, by check and then oldest first."""
    table = _ROLLUP_TABLES[step]
    return _load_rollups(
        db, table, table.c.check.in_(checks) & table.c.start.between(floor_time(since, step), until)
    )


def get_first_metrics(db: Db, check: str, since: datetime) -> dict[str, float]:
    """Return the earliest hourly means of `check` from `since` on."""
    columns = check_hours.c
    query = sa.select(columns.metrics).order_by(columns.start).limit(1)
    conditions = columns.check == check, columns.start >= floor_time(since, HOUR), columns.probes > 0
    return db.scalar(query.where(*conditions)) or {}


def sum_uptime(db: Db, check: str, since: datetime, until: datetime) -> Uptime:
    """Sum the hourly rollups that start from `since` to `until`."""
    columns = check_hours.c
    query = sa.select(*(sa.func.coalesce(sa.func.sum(columns[name]), 0) for name in DURATION_COLUMNS))
    return Uptime(*db.execute(query.where(columns.check == check, columns.start.between(since, until))).one())


def get_last_rollup_time(db: Db, check: str) -> datetime | None:
    columns = check_hours.c
    query = sa.select(columns.last_at).where(columns.check == check)
    return db.scalar(query.order_by(columns.start.desc()).limit(1))


def purge_samples(db: Db, before: datetime) -> int:
    return _purge_rows(db, check_samples.c.time, before)


def purge_rollups(db: Db, before: datetime, step: timedelta = HOUR) -> int:
    return _purge_rows(db, _ROLLUP_TABLES[step].c.start, before)


def _purge_rows(db: Db, time_column: sa.Column[Any], before: datetime) -> int:
    """Delete check by check, so that the primary key finds the rows without a scan."""
    check = time_column.table.c.check
    names = db.scalars(select_distinct_values(check)).all()
    delete = sa.delete(time_column.table).where(time_column < before)
    return sum(db.execute(delete.where(check == name)).rowcount for name in names)


def _load_rollups(db: Db, table: sa.Table, condition: sa.ColumnElement[bool]) -> list[Rollup]:
    rows: Sequence[Any] = db.execute(table.select().where(condition).order_by(*table.primary_key)).all()
    rollups = [Rollup(*row) for row in rows]
    for rollup in rollups:
        rollup.worst = Status(rollup.worst)
        rollup.ranges = {metric: MetricRange(*values) for metric, values in rollup.ranges.items()}
    return rollups


def _to_row(rollup: Rollup) -> dict[str, Any]:
    rollup = replace(rollup, metrics=round_metrics(rollup.metrics))
    return {name: getattr(rollup, name) for name in check_hours.c.keys()}  # noqa: SIM118

"""Add samples, five-minute rollups, uptime and the state of the anomaly detectors."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_STRING = sa.String().with_variant(sa.String(collation="C"), "postgresql")
_DEFAULT_INTERVAL_S = 60


def upgrade() -> None:
    op.create_table(
        "check_samples",
        sa.Column("check", _STRING, primary_key=True),
        sa.Column("time", sa.DateTime, primary_key=True),
        sa.Column("status", _STRING, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "check_five_minutes",
        sa.Column("check", _STRING, primary_key=True),
        sa.Column("start", sa.DateTime, primary_key=True),
        sa.Column("last_at", sa.DateTime, nullable=False),
        sa.Column("probes", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("worst", _STRING, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        *_build_new_rollup_columns(),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "anomaly_detectors",
        sa.Column("check", _STRING, primary_key=True),
        sa.Column("state", sa.LargeBinary, nullable=False),
    )
    op.alter_column("check_hours", "hour", new_column_name="start")
    for column in _build_new_rollup_columns():
        op.add_column("check_hours", column)
    _estimate_uptime()


def _build_new_rollup_columns() -> list[sa.Column[Any]]:
    names = ("up_s", "down_s", "maintenance_s")
    durations = [sa.Column(name, sa.Float, nullable=False, server_default="0") for name in names]
    return [sa.Column("ranges", sa.JSON, nullable=False, server_default="{}"), *durations]


def _estimate_uptime() -> None:
    """Count each stored probe as one interval of its check. Failures in an `unknown` hour are no data."""
    db = op.get_bind()
    hours = sa.table(
        "check_hours", *map(sa.column, ("check", "probes", "failures", "worst", "up_s", "down_s"))
    )
    states = sa.table("check_states", sa.column("name"), sa.column("every", sa.Interval))
    intervals_s = {name: every.total_seconds() for name, every in db.execute(states.select())}
    for name in db.scalars(sa.select(hours.c.check).distinct()).all():
        interval_s = intervals_s.get(name, _DEFAULT_INTERVAL_S)
        probe_s = sa.case((hours.c.probes * interval_s > 3600, 3600.0 / hours.c.probes), else_=interval_s)
        down_s = sa.case((hours.c.worst == "unknown", 0), else_=hours.c.failures * probe_s)
        update = hours.update().where(hours.c.check == name)
        db.execute(update.values(up_s=(hours.c.probes - hours.c.failures) * probe_s, down_s=down_s))

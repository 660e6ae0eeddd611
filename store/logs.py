"""Each log check's cursor, rate limit, patterns and occurrence counts."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime

import sqlalchemy as sa

from ..models.common.times import DAY
from ..models.logs.cursors import LogCursor
from ..models.logs.error_rate import ErrorRate
from ..models.logs.normalization import TemplateMiner
from ..models.logs.patterns import LogPattern, PatternRepeatCount
from ..models.logs.rate_limit import LogRateLimit
from .database.connection import Db
from .database.key_value import StateMap
from .database.schema import UtcDateTime, build_insert, load_all, metadata, upsert_rows

MAX_STORED_PATTERNS = 200_000
COUNT_RETENTION = 14 * DAY
_SLOT_SECONDS = 900

# Keyed by check name.
CURSORS = StateMap("log/cursor/", LogCursor)
RATE_LIMITS = StateMap("log/allowance/", LogRateLimit)
ERROR_RATES = StateMap("log/error-rate/", ErrorRate)
TEMPLATE_MINERS = StateMap("log/families/", TemplateMiner)

log_patterns = sa.Table(
    "log_patterns",
    metadata,
    sa.Column("check", sa.String, primary_key=True),
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("template", sa.Text, nullable=False),
    sa.Column("sample", sa.Text, nullable=False),
    sa.Column("position", sa.Text, nullable=False),
    sa.Column("level", sa.Integer, nullable=False),
    sa.Column("system", sa.Boolean, nullable=False),
    sa.Column("count", sa.BigInteger, nullable=False),
    sa.Column("first_seen", UtcDateTime, nullable=False),
    sa.Column("last_seen", UtcDateTime, nullable=False),
    sa.Column("reason", sa.String, nullable=False),
    sa.Column("muted", sa.Boolean, nullable=False),
    sa.Column("notified_at", UtcDateTime),
    sa.Column("notified_rate", sa.BigInteger, nullable=False),
    sa.Column("recurrence_count", sa.Integer, nullable=False),
    sa.Column("minute", sa.BigInteger, nullable=False),
    sa.Column("minute_count", sa.BigInteger, nullable=False),
    sa.Column("notified_scope", sa.JSON, nullable=False, server_default="{}"),
    sa.Index("ix_log_patterns_check_last_seen", "check", "last_seen"),
)
log_counts = sa.Table(
    "log_counts",
    metadata,
    sa.Column("slot", UtcDateTime, primary_key=True),
    sa.Column("check", sa.String, primary_key=True),
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("records", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)


def get_patterns(db: Db, check: str, ids: Collection[str]) -> dict[str, LogPattern]:
    query = log_patterns.select().where(log_patterns.c.check == check, log_patterns.c.id.in_(list(ids)))
    return {pattern.id: pattern for pattern in load_all(db, LogPattern, query)}


def save_patterns(db: Db, check: str, patterns: Iterable[LogPattern]) -> None:
    rows = [
        {
            **pattern.model_dump(),
            "check": check,
            "level": int(pattern.level),
            "notified_scope": pattern.notified_scope.model_dump(mode="json", exclude_defaults=True),
        }
        for pattern in patterns
    ]
    upsert_rows(db, log_patterns, rows)


def list_patterns(db: Db, check: str, limit: int = 20) -> list[LogPattern]:
    """Return the patterns of `check`, most recently seen first."""
    query = log_patterns.select().where(log_patterns.c.check == check)
    return load_all(db, LogPattern, query.order_by(log_patterns.c.last_seen.desc()).limit(limit))


def list_muted_or_notified(db: Db, check: str, limit: int) -> list[LogPattern]:
    """Return the muted patterns of `check`, then the notified ones, most recently seen first."""
    columns = log_patterns.c
    query = log_patterns.select().where(
        columns.check == check, columns.muted | columns.notified_at.is_not(None)
    )
    return load_all(
        db, LogPattern, query.order_by(columns.muted.desc(), columns.last_seen.desc()).limit(limit)
    )


def set_muted(db: Db, check: str, pattern_id: str, muted: bool = True) -> bool:
    """Mute or unmute a pattern, and return whether it exists. A muted pattern is only counted."""
    statement = log_patterns.update().where(log_patterns.c.check == check, log_patterns.c.id == pattern_id)
    return bool(db.execute(statement.values(muted=muted)).rowcount)


def list_muted(db: Db) -> list[tuple[str, LogPattern]]:
    query = log_patterns.select().where(log_patterns.c.muted).order_by("check", "first_seen")
    return [(row["check"], LogPattern.model_validate(dict(row))) for row in db.execute(query).mappings()]


def add_counts(db: Db, check: str, counts: Mapping[str, int], now: datetime) -> None:
    if counts:
        statement = build_insert(db, log_counts)
        total = {"records": log_counts.c.records + statement.excluded.records}
        slot = _get_slot_start(now)
        rows = [{"slot": slot, "check": check, "kind": key, "records": n} for key, n in counts.items()]
        key_columns = list(log_counts.primary_key)
        db.execute(statement.on_conflict_do_update(index_elements=key_columns, set_=total), rows)


def list_repeats(
    db: Db, since: datetime, limit: int = 100, *, system: bool | None = None
) -> list[PatternRepeatCount]:
    """Return counts of unnotified records, from the 15-minute slot containing `since`, most severe first."""
    totals = (
        sa.select(log_counts.c.check, log_counts.c.kind, sa.func.sum(log_counts.c.records).label("records"))
        .where(log_counts.c.slot >= _get_slot_start(since))
        .group_by(log_counts.c.check, log_counts.c.kind)
        .subquery()
    )
    query = (
        sa.select(log_patterns, totals.c.records)
        .join(totals, sa.and_(totals.c.check == log_patterns.c.check, totals.c.kind == log_patterns.c.id))
        .where(sa.true() if system is None else log_patterns.c.system == system)
        .order_by(
            log_patterns.c.level.desc(),
            log_patterns.c.notified_at.is_not(None),
            totals.c.records.desc(),
            log_patterns.c.id,
        )
        .limit(limit)
    )
    return [
        PatternRepeatCount(check=row["check"], pattern=LogPattern(**row), count=row["records"])
        for row in db.execute(query).mappings()
    ]


def purge_history(db: Db, before: datetime, max_patterns: int = MAX_STORED_PATTERNS) -> int:
    """Delete old counts and old unmuted patterns, and return the number of deleted rows."""
    newest: datetime | None = db.scalar(sa.select(sa.func.max(log_counts.c.slot)))
    count_cutoff = max(before, newest - COUNT_RETENTION) if newest else before
    deleted_count = db.execute(log_counts.delete().where(log_counts.c.slot < count_cutoff)).rowcount
    unmuted = sa.not_(log_patterns.c.muted)
    expired = log_patterns.delete().where(unmuted, log_patterns.c.last_seen < before)
    deleted_count += db.execute(expired).rowcount
    # Never-notified patterns are evicted first, so that a flood does not make a known pattern new again.
    key = (log_patterns.c.check, log_patterns.c.id)
    retention_order = (log_patterns.c.notified_at.is_(None), log_patterns.c.last_seen.desc())
    surplus = sa.select(*key).where(unmuted).order_by(*retention_order).offset(max_patterns)
    return deleted_count + db.execute(log_patterns.delete().where(sa.tuple_(*key).in_(surplus))).rowcount


def _get_slot_start(timestamp: datetime) -> datetime:
    return datetime.fromtimestamp(timestamp.timestamp() // _SLOT_SECONDS * _SLOT_SECONDS, UTC)

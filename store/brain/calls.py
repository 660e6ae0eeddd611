"""The `calls` table. A row is inserted before each LLM call, with the call's maximum cost."""

from collections.abc import Collection
from datetime import datetime, tzinfo
from typing import Any

import sqlalchemy as sa

from ...models.brain.budget import BudgetLedger, get_day_start, get_month_start
from ...models.brain.calls import CallState, DaySpend, ModelCall, Spend
from ...models.common.times import DAY
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_id_column, load_all, metadata, to_row

TOPIC = "calls"

calls = sa.Table(
    "calls",
    metadata,
    build_id_column(),
    sa.Column("started_at", UtcDateTime, nullable=False, index=True),
    sa.Column("purpose", sa.String, nullable=False),
    sa.Column("routine", sa.Boolean, nullable=False),
    sa.Column("model", sa.String, nullable=False),
    sa.Column("usd", sa.Float),
    sa.Column("wake_id", sa.BigInteger),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("input_tokens", sa.BigInteger, nullable=False),
    sa.Column("output_tokens", sa.BigInteger, nullable=False),
    sqlite_autoincrement=True,
)


def add_call(db: Db, call: ModelCall) -> ModelCall:
    """Insert `call`, and return it with its ID."""
    publish_on_commit(db, TOPIC)
    call_id = db.execute(calls.insert().returning(calls.c.id), to_row(call)).scalar_one()
    return call.model_copy(update={"id": call_id})


def update_call(db: Db, call: ModelCall) -> None:
    publish_on_commit(db, TOPIC)
    db.execute(calls.update().where(calls.c.id == call.id), to_row(call))


def sum_spend(db: Db, since: datetime) -> Spend:
    return _load_spend(db, _build_sum_query(since))


def sum_for_requests(db: Db, request_ids: Collection[int], since: datetime) -> Spend:
    return _load_spend(db, _build_sum_query(since).where(calls.c.wake_id.in_(request_ids)))


def sum_by_purpose(db: Db, since: datetime) -> dict[str, Spend]:
    query = _build_sum_query(since).add_columns(calls.c.purpose).group_by(calls.c.purpose)
    rows = db.execute(query.order_by(calls.c.purpose)).mappings()
    return {row["purpose"]: Spend.model_validate(dict(row)) for row in rows}


def sum_by_day(db: Db, since: datetime, zone: tzinfo) -> list[DaySpend]:
    """Return the totals of each day that had calls, oldest first."""
    # SQLite has no time zone support, so each day is queried as an index range.
    days: list[DaySpend] = []
    while first := db.scalar(sa.select(sa.func.min(calls.c.started_at)).where(_build_billable_filter(since))):
        start = get_day_start(first, zone)
        total = _load_spend(db, _build_sum_query(since).where(calls.c.started_at < start + DAY))
        days.append(DaySpend(day=start.date(), **total.model_dump()))
        since = start + DAY
    return days


def load_ledger(db: Db, now: datetime, zone: tzinfo, unpriced_model: str | None = None) -> BudgetLedger:
    """Return the totals. With `unpriced_model`, also count the calls that its daily limit exempts."""
    today = _build_sum_query(get_day_start(now, zone))
    exempt = today.where(calls.c.model != unpriced_model, calls.c.usd.is_not(None))
    return BudgetLedger(
        now=now.astimezone(zone),
        month=sum_spend(db, get_month_start(now, zone)),
        today=_load_spend(db, today),
        routine_today=_load_spend(db, today.where(calls.c.routine)),
        exempt_calls=_load_spend(db, exempt).calls if unpriced_model else 0,
        exempt_routine_calls=_load_spend(db, exempt.where(calls.c.routine)).calls if unpriced_model else 0,
    )


def count_diagnosed_requests(db: Db, since: datetime | None = None) -> int:
    """Count the diagnosis requests that called the LLM, regardless of their turn count and outcome."""
    query = sa.select(sa.func.count(calls.c.wake_id.distinct()))
    return db.scalar(query.where(calls.c.started_at >= since) if since else query) or 0


def purge_calls(db: Db, before: datetime) -> int:
    """Delete old calls, except for the 32 days up to the latest one, which the budget needs."""
    latest = db.scalar(sa.select(sa.func.max(calls.c.started_at))) or before
    return db.execute(calls.delete().where(calls.c.started_at < min(before, latest - 32 * DAY))).rowcount


def _build_billable_filter(since: datetime) -> sa.ColumnElement[bool]:
    return sa.and_(calls.c.started_at >= since, calls.c.state != CallState.REJECTED)


def _build_sum_query(since: datetime) -> sa.Select[*tuple[Any, ...]]:
    columns = {
        "input_tokens": calls.c.input_tokens,
        "output_tokens": calls.c.output_tokens,
        "usd": calls.c.usd,
        "reserved_usd": sa.case((calls.c.state == CallState.RESERVED, calls.c.usd)),
    }
    return sa.select(
        sa.func.count().label("calls"),
        (sa.func.count() - sa.func.count(calls.c.usd)).label("unpriced_calls"),
        *(sa.func.coalesce(sa.func.sum(column), 0).label(name) for name, column in columns.items()),
    ).where(_build_billable_filter(since))


def _load_spend(db: Db, query: sa.Executable) -> Spend:
    return load_all(db, Spend, query)[0]

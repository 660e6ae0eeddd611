"""The collectors' circuit breakers. A breaker with no failures has no row."""

import sqlalchemy as sa

from ...models.briefing.circuit_breaker import CircuitBreaker
from ..database.connection import Db
from ..database.schema import UtcDateTime, load_one, metadata, to_row, upsert_rows

breakers = sa.Table(
    "breakers",
    metadata,
    sa.Column("collector", sa.String, primary_key=True),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("failed_at", UtcDateTime),
)


def get_breaker(db: Db, collector: str) -> CircuitBreaker:
    breaker = load_one(db, CircuitBreaker, breakers.select().where(breakers.c.collector == collector))
    return breaker or CircuitBreaker(collector=collector)


def save_breaker(db: Db, breaker: CircuitBreaker) -> None:
    upsert_rows(db, breakers, [to_row(breaker)])


def close_breaker(db: Db, collector: str) -> None:
    db.execute(breakers.delete().where(breakers.c.collector == collector))

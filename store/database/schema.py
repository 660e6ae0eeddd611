"""Column types, and conversion between rows and models."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel
lazy from sqlalchemy.dialects import postgresql, sqlite

metadata = sa.MetaData()
"""Only migrations create tables and indexes. The declarations omit `postgresql_where`, because any
`postgresql_*` argument imports that dialect, which adds 70 ms to every command."""


class UtcDateTime(sa.TypeDecorator[datetime]):
    """Stored as naive UTC, which SQLite and PostgreSQL compare identically."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def build_id_column() -> sa.Column[int]:
    # SQLite autoincrements only a column of the type INTEGER.
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def build_insert(db: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT that supports ON CONFLICT in the dialect of `db`."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def upsert_rows(db: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Insert `rows`, overwriting those with the same primary key."""
    if rows:
        insert, key = build_insert(db, table), table.primary_key
        changes = {name: insert.excluded[name] for name in rows[0] if name not in key.columns}
        db.execute(insert.on_conflict_do_update(index_elements=list(key), set_=changes), rows)


def to_row(model: BaseModel) -> dict[str, Any]:
    """Return the fields of `model` as column values, without the id that the database assigns."""
    return model.model_dump(exclude={"id"})


def load_all[M: BaseModel](db: sa.Connection, model: type[M], query: sa.Executable) -> list[M]:
    return [model.model_validate(dict(row)) for row in db.execute(query).mappings()]


def load_one[M: BaseModel](db: sa.Connection, model: type[M], query: sa.Executable) -> M | None:
    return next(iter(load_all(db, model, query)), None)


def select_distinct_values(column: sa.Column[str]) -> sa.Select[str]:
    """Select the distinct values with a loose index scan, where `DISTINCT` may read every row."""
    aliased = column.table.alias().c[column.name]  # usable inside a statement on the same table
    minimum = sa.select(sa.func.min(aliased).label("value"))
    values = minimum.cte(recursive=True, nesting=True)
    next_value = minimum.where(aliased > values.c.value).scalar_subquery()
    values = values.union_all(sa.select(next_value).where(values.c.value.is_not(None)))
    return sa.select(values.c.value).where(values.c.value.is_not(None))

"""Copies a database to or from PostgreSQL, with its ids and their sequences.

Tables are reflected from the database, not taken from the code, so an older schema can be copied too.
"""

from typing import Any

import sqlalchemy as sa

from . import migrate
from .engines import StoreError
lazy from .postgres import load_rows

_BATCH_ROWS = 500
_sqlite_sequence = sa.table("sqlite_sequence", sa.column("name", sa.String), sa.column("seq", sa.Integer))


def copy_database(source: sa.Connection, target: sa.Connection) -> dict[str, int]:
    """Copy every table, and return the row counts by table name. The caller commits."""
    version = require_schema_version(source)
    _require_empty(target)
    if (migrate.get_version(target) or version) > version:
        raise StoreError("the target has the schema of a later release; use an empty database")
    migrate.upgrade_schema(target, version)
    # PostgreSQL's column types are more precise: SQLite reflects an interval as a datetime.
    inspector = sa.inspect(source if _is_postgres(source) else target)
    counts: dict[str, int] = {}
    for name in sorted(_list_tables(source) & _list_tables(target)):
        columns = inspector.get_columns(name)
        _copy_rows(source, target, name, {column["name"]: column["type"].as_generic() for column in columns})
        if any(column["name"] == "id" and column.get("autoincrement") for column in columns):
            _set_sequence_value(target, name, _get_sequence_value(source, name))
        counts[name] = _count_rows(source, name)
        if (copied_count := _count_rows(target, name)) != counts[name]:
            raise StoreError(f"copied {copied_count} of {counts[name]} rows of {name}; rolled back")
    return counts


def require_schema_version(db: sa.Connection) -> str:
    if version := migrate.get_version(db):
        return version
    raise StoreError("the source database has no Pulse tables")


def _require_empty(db: sa.Connection) -> None:
    if tables := sorted(name for name in _list_tables(db) if _count_rows(db, name)):
        raise StoreError(f"the target already has data, in {', '.join(tables)}; use an empty database")


def _copy_rows(
    source: sa.Connection, target: sa.Connection, name: str, types: dict[str, sa.types.TypeEngine[Any]]
) -> None:
    # JSON is copied as text, which keeps `null` distinct from NULL.
    json_columns = {key for key, type in types.items() if isinstance(type, sa.JSON)}
    columns = (sa.column(key, None if key in json_columns else type) for key, type in types.items())
    table = sa.table(name, *columns)
    casts = json_columns if _is_postgres(source) else ()  # SQLite would round a bare number
    query = sa.select(*(column.cast(sa.Text) if column.name in casts else column for column in table.c))
    with source.execute(query.execution_options(yield_per=_BATCH_ROWS)) as result:
        if _is_postgres(target):
            load_rows(target, name, list(types), result)
        else:
            for batch in result.partitions(_BATCH_ROWS):
                target.execute(table.insert(), [dict(zip(types, row, strict=True)) for row in batch])


def _get_sequence_value(db: sa.Connection, name: str) -> int:
    """Return the last id issued. Its row may have been purged, and the id must not be reused."""
    if _is_postgres(db):
        sequence_query = sa.select(sa.func.pg_sequence_last_value(sa.func.pg_get_serial_sequence(name, "id")))
    else:
        sequence_query = sa.select(_sqlite_sequence.c.seq).where(_sqlite_sequence.c.name == name)
    max_id_query = sa.select(sa.func.max(sa.column("id", sa.BigInteger))).select_from(sa.table(name))
    return max(db.scalar(sequence_query) or 0, db.scalar(max_id_query) or 0)


def _set_sequence_value(db: sa.Connection, name: str, last_id: int) -> None:
    if not last_id:
        return
    if _is_postgres(db):
        db.execute(sa.select(sa.func.setval(sa.func.pg_get_serial_sequence(name, "id"), last_id)))
    else:
        db.execute(_sqlite_sequence.delete().where(_sqlite_sequence.c.name == name))
        db.execute(_sqlite_sequence.insert().values(name=name, seq=last_id))


def _list_tables(db: sa.Connection) -> set[str]:
    return set(sa.inspect(db).get_table_names()) - {migrate.VERSION_TABLE}


def _count_rows(db: sa.Connection, name: str) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(sa.table(name))).scalar_one()


def _is_postgres(db: sa.Connection) -> bool:
    return db.dialect.name == "postgresql"

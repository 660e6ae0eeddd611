"""Creates the SQLite or PostgreSQL engine for a `database_url`."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy import event, exc

from ...models.common.base import PulseError

_EXAMPLE_URL = "postgresql://USER:PASSWORD@HOST/DATABASE"


class StoreError(PulseError):
    """The database cannot be opened, read or written."""


def build_url(location: str | Path) -> sa.URL:
    """Parse a URL or a SQLite path. Errors never quote it: any part of a mistyped URL may be the password."""
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    try:
        url = sa.make_url(location.strip())
    except exc.ArgumentError, ValueError:
        raise StoreError(f"invalid database URL; expected a form like {_EXAMPLE_URL}") from None
    backend = url.get_backend_name().lower()
    if backend == "sqlite":
        return url.set(drivername="sqlite")
    if backend not in ("postgres", "postgresql"):
        raise StoreError(f"the database must be SQLite or PostgreSQL, like {_EXAMPLE_URL}")
    if "@" in f"{url.host}{url.database}":
        raise StoreError("the database URL has more than one @; in a password, write it as %40")
    return url.set(drivername="postgresql")


def redact_url(url: sa.URL) -> str:
    secrets = [name for name in url.query if "password" in name.lower()]
    return str(url.difference_update_query(secrets))


def create_engine(url: sa.URL) -> sa.Engine:
    options: dict[str, Any] = {"json_serializer": _to_json, "max_overflow": -1, "hide_parameters": True}
    if url.drivername == "sqlite":
        engine = sa.create_engine(url, **options)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    try:
        from . import postgres
    except ImportError as error:
        raise StoreError("PostgreSQL needs its driver: pip install 'prefect-pulse[postgres]'") from error
    return postgres.create_engine(url, **options)


def _to_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver would defer BEGIN, and never use IMMEDIATE
    connection.execute("PRAGMA busy_timeout=30000")
    connection.execute("PRAGMA synchronous=FULL")
    # These two pragmas persist in the file, and setting them again would wait for every writer.
    if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
        connection.execute("PRAGMA auto_vacuum=INCREMENTAL")
        connection.execute("PRAGMA journal_mode=WAL")

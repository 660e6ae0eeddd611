"""Runs the query of a `sql` check on a user's database, in a read-only session with a timeout."""

import math
import re
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy import exc

from ...models.checks.sql_results import QueryResult, convert_cell
from ...models.common.base import PulseError
from ...models.common.masking import register_secret

MAX_SQLITE_VALUE_BYTES = 50_000_000
DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}

_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
}
_EXTRAS = {"postgresql": "postgres", "mysql": "mysql"}
_EXAMPLE_URLS = '"postgresql://USER:PASSWORD@HOST/DATABASE", "mysql://…" or "sqlite:////var/lib/app.db"'
# These pragmas would change Pulse's own SQLite connections, because they apply to the whole process.
_PROCESS_PRAGMAS = {"data_store_directory", "hard_heap_limit", "soft_heap_limit", "temp_store_directory"}
_SHOW_SETTING = re.compile(r"\s*show\s+[\w.]+[\s;]*", re.IGNORECASE)
_ACCESS_ERROR = re.compile(
    r"authentication failed|access denied|permission denied|no password supplied|pg_hba|invalid connection",
    re.IGNORECASE,
)
_MYSQL_TIMEOUT_CODES = {1969, 3024}
_MYSQL_OUTAGE_CODES = {1030, 1034, 1053, 1194, 1205, 1927, 2006, 2013}
_POSTGRES_OUTAGE_CLASSES = ("08", "53", "55P03", "57", "58", "XX")
_SQLITE_OUTAGE_ERRORS = ("SQLITE_BUSY", "SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_NOTADB")


class DatabaseUnavailableError(Exception):
    """The database is unreachable, overloaded or corrupt. A rejected query or login is a `PulseError`."""


def parse_url(raw_url: str) -> sa.URL:
    """Parse `raw_url` and register its password. Errors never quote it: any part may be the password."""
    try:
        url = sa.make_url(raw_url.strip())
    except exc.ArgumentError, ValueError:
        raise ValueError(f"invalid database URL; expected {_EXAMPLE_URLS}") from None
    for name, values in url.normalized_query.items():
        if re.search("passw", name, re.IGNORECASE):
            register_secret(values[0])
    register_secret(url.password or "")
    if not (driver := _DRIVERS.get(url.drivername.partition("+")[0].lower())):
        raise ValueError(f"only SQLite, PostgreSQL and MySQL are supported; expected {_EXAMPLE_URLS}")
    if driver == "sqlite":
        if url.host or url.database in (None, "", ":memory:"):
            raise ValueError('a SQLite URL names a file: "sqlite:////var/lib/app.db" or "sqlite:///app.db"')
    elif "@" in f"{url.host}{url.database}":
        raise ValueError("the database URL has more than one @; in a password, write it as %40")
    elif not 0 < (url.port or 1) < 65536:
        raise ValueError(f"invalid port {url.port}")
    return url.set(drivername=driver)


def run_query(
    url: sa.URL, query: str, timeout_s: float, max_rows: int, resolve_path: Callable[[Path], Path]
) -> QueryResult:
    """Return the first `max_rows` rows. Raise `TimeoutError`, `DatabaseUnavailableError` or `PulseError`."""
    deadline = time.monotonic() + timeout_s
    engine = _create_engine(url, deadline, resolve_path)
    is_connected = False
    try:
        with engine.connect().execution_options(no_parameters=True) as connection:  # rolls back on exit
            is_connected = True
            _restrict_session(connection, max(deadline - time.monotonic(), 0.01), max_rows)
            # PostgreSQL streams through DECLARE CURSOR, which accepts exactly one SELECT and nothing else.
            options = {"stream_results": not _SHOW_SETTING.fullmatch(query)}
            with connection.exec_driver_sql(query, execution_options=options) as result:
                if not result.returns_rows:
                    raise PulseError("the statement returns no result set")
                columns = list(result.keys())
                rows = [[convert_cell(cell) for cell in row] for row in result.fetchmany(max_rows + 1)]
        if time.monotonic() > deadline:  # MySQL's SLEEP returns a value when it is interrupted
            raise TimeoutError
        return QueryResult(columns, rows[:max_rows], len(rows) > max_rows)
    except exc.DBAPIError as error:
        raise _translate_error(error.orig or error, is_connected) from None
    finally:
        engine.dispose()


def _create_engine(url: sa.URL, deadline: float, resolve_path: Callable[[Path], Path]) -> sa.Engine:
    backend, timeout_s = url.get_backend_name(), deadline - time.monotonic()
    if backend == "sqlite":
        path = resolve_path(Path((url.database or "").removeprefix("file:")))
        return sa.create_engine(
            "sqlite://", creator=lambda: _open_sqlite(path, deadline), poolclass=sa.NullPool
        )
    arguments: dict[str, Any]
    if backend == "postgresql":
        arguments = {"connect_timeout": math.ceil(timeout_s), "fallback_application_name": "pulse"}
        arguments |= {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
        arguments |= {"prepare_threshold": None, "client_encoding": "utf8", "autocommit": False}
    else:
        # `client_flag` from the URL could enable several statements in one query.
        arguments = {"connect_timeout": timeout_s, "client_flag": 0, "local_infile": False}
        arguments |= dict.fromkeys(("read_timeout", "write_timeout"), timeout_s + 1)
    try:
        return sa.create_engine(url, connect_args=arguments, poolclass=sa.NullPool)
    except ImportError as error:
        raise PulseError(f"the driver is missing: pip install 'prefect-pulse[{_EXTRAS[backend]}]'") from error


def _open_sqlite(path: Path, deadline: float) -> sqlite3.Connection:
    def authorize_action(action: int, name: str | None, *_: str | None) -> int:
        is_process_pragma = action == sqlite3.SQLITE_PRAGMA and (name or "").lower() in _PROCESS_PRAGMAS
        # VACUUM INTO attaches its output file, and would succeed on a read-only connection.
        return (
            sqlite3.SQLITE_DENY if is_process_pragma or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK
        )

    try:
        path.stat()
    except PermissionError:
        raise PulseError(f"permission denied for {path}; give Pulse's user read access") from None
    except OSError as error:
        raise DatabaseUnavailableError(error.strerror) from None
    busy_timeout_s = max(deadline - time.monotonic(), 0)
    connection = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=ro", timeout=busy_timeout_s, uri=True, autocommit=True
    )
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")
    connection.execute("PRAGMA query_only=ON")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_SQLITE_VALUE_BYTES)
    connection.set_authorizer(authorize_action)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
    return connection


def _restrict_session(connection: sa.Connection, timeout_s: float, max_rows: int) -> None:
    timeout_ms = math.ceil(timeout_s * 1000)
    statements: list[str] = []
    if connection.dialect.name == "postgresql":
        # Both end with the transaction, so they do not leak to other clients of a connection pooler.
        statements = ["SET TRANSACTION READ ONLY", f"SET LOCAL statement_timeout = {timeout_ms}"]
    elif connection.dialect.name == "mysql":
        is_mariadb = cast(Any, connection.dialect).is_mariadb
        limit = (
            f"max_statement_time = {timeout_s:.3f}" if is_mariadb else f"max_execution_time = {timeout_ms}"
        )
        statements = [
            f"SET SESSION {limit}, sql_select_limit = {max_rows + 1}",
            "SET SESSION TRANSACTION READ ONLY",  # DDL commits implicitly, which ends a read-only transaction
            "START TRANSACTION READ ONLY",
        ]
    for statement in statements:
        connection.exec_driver_sql(statement)


def _translate_error(error: BaseException, is_connected: bool) -> Exception:
    mysql_code = error.args[0] if len(error.args) == 2 and isinstance(error.args[0], int) else None
    text = str(error.args[1] if mysql_code else error).strip().partition("\n")[0]
    state: str = "" if mysql_code else getattr(error, "sqlstate", None) or ""
    sqlite_name: str = getattr(error, "sqlite_errorname", "")
    if state == "57014" or sqlite_name == "SQLITE_INTERRUPT" or mysql_code in _MYSQL_TIMEOUT_CODES:
        return TimeoutError()
    if sqlite_name.startswith("SQLITE_CANTOPEN"):
        return PulseError(f"{text}; it must be a file that Pulse's user can read")
    if not is_connected:
        text = re.sub(r"^(connection failed: )?(connection to server .*? failed: )?(FATAL: +)?", "", text)
        if _ACCESS_ERROR.search(text):
            return PulseError(f"the login was rejected: {text}")
        return DatabaseUnavailableError(text)
    if (
        state.startswith(_POSTGRES_OUTAGE_CLASSES)
        or sqlite_name.startswith(_SQLITE_OUTAGE_ERRORS)
        or mysql_code in _MYSQL_OUTAGE_CODES
        or (type(error).__name__ == "OperationalError" and not (state or sqlite_name or mysql_code))
    ):
        return DatabaseUnavailableError(text)
    return PulseError(f"the query was rejected: {text}")

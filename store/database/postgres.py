"""PostgreSQL connections with timeouts and reconnection. Imported only when PostgreSQL is configured."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg import sql
from psycopg.abc import RV, PQGen
from psycopg.errors import _WaitTimeout  # pyright: ignore[reportPrivateUsage]
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import event, exc

CONNECT_TIMEOUT_S = 10
QUERY_TIMEOUT_S = 30
IDLE_TRANSACTION_TIMEOUT_S = 20
"""The server then ends the writer's session, so that a hung host cannot block the other hosts."""

_WRITE_LOCK_ID = 0x50554C53
_DEFAULT_PARAMETERS = {
    "application_name": "pulse",
    "connect_timeout": CONNECT_TIMEOUT_S,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


class _Connection(psycopg.Connection[Any]):
    """Adds a query timeout: TCP keepalives detect a dead host, but not a hung server."""

    timeout_s: float | None = None

    def wait(self, gen: PQGen[RV], interval: float = 0.1, timeout: float | None = None) -> RV:
        try:
            return super().wait(gen, interval, self.timeout_s if timeout is None else timeout)
        except _WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"query timed out after {self.timeout_s} s") from None


class _NulSafeDumper(StrDumperUnknown):
    """Replaces NUL, which PostgreSQL rejects: one such value would fail its batch on every retry."""

    def dump(self, obj: str) -> Any:
        return super().dump(obj.replace("\0", "\N{REPLACEMENT CHARACTER}"))


def create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        # A writer must see what was committed while it waited for the write lock.
        isolation_level="READ COMMITTED",
        **options,
    )
    event.listen(engine, "do_connect", _open_connection)
    event.listen(engine, "checkin", _reset_timeout)
    return engine


def acquire_write_lock(db: sa.Connection, *, no_timeout: bool) -> None:
    """Acquire the advisory lock that serializes writers. `no_timeout` disables all timeouts."""
    if no_timeout:
        cast(_Connection, db.connection.driver_connection).timeout_s = None
    idle_ms, lock_ms = (0, 0) if no_timeout else (IDLE_TRANSACTION_TIMEOUT_S * 1000, QUERY_TIMEOUT_S * 900)
    db.exec_driver_sql(
        f"SELECT set_config('idle_in_transaction_session_timeout', '{idle_ms}', true), "
        f"set_config('lock_timeout', '{lock_ms}', true), pg_advisory_xact_lock({_WRITE_LOCK_ID})"
    )


def load_rows(db: sa.Connection, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Insert `rows` with COPY, which is several times as fast as INSERT."""
    names = sql.SQL(", ").join(map(sql.Identifier, columns))
    statement = sql.SQL("COPY {} ({}) FROM STDIN").format(sql.Identifier(table), names)
    connection = cast(_Connection, db.connection.driver_connection)
    try:
        with connection.cursor() as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:
        raise exc.DBAPIError(None, None, error) from error


def _open_connection(
    _dialect: object, _record: object, arguments: Any, parameters: dict[str, Any]
) -> _Connection:
    settings: dict[str, Any] = _DEFAULT_PARAMETERS | parameters | {"client_encoding": "utf8"}
    connection = _Connection.connect(*arguments, **settings)
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        connection.close()
        raise psycopg.OperationalError(
            f"its encoding is {encoding}; create it with `createdb --encoding UTF8 --template template0`"
        )
    connection.adapters.register_dumper(str, _NulSafeDumper)
    connection.timeout_s = QUERY_TIMEOUT_S
    return connection


def _reset_timeout(connection: _Connection | None, _record: object) -> None:
    if connection:
        connection.timeout_s = QUERY_TIMEOUT_S

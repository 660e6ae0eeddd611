"""Reads Uptime Kuma's SQLite database, or a JSON backup of version 1."""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

from ...models.common.base import PulseError
from ...models.importers.kuma_records import TABLE_NAMES, KumaExport, parse_backup
from ...models.importers.plan import require_monitor_limit
from .source_files import read_json

MAX_ROWS = 500_000
_SQLITE_HEADER = b"SQLite format 3\0"


def read_kuma_export(path: Path) -> KumaExport:
    """Read `kuma.db`, the data directory that contains it, or a JSON backup."""
    if path.is_dir():
        path /= "kuma.db"
        if not path.exists():
            raise PulseError("the directory has no kuma.db; a MariaDB database cannot be imported")
    if path.is_file():
        with path.open("rb") as stream:
            is_database = stream.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
        if is_database:
            return _read_database(path.resolve())
    try:
        document = read_json(path)
    except PulseError as error:
        raise PulseError(f"expected an SQLite database or a JSON backup; {error}") from None
    return parse_backup(document)


def _read_database(path: Path) -> KumaExport:
    # A WAL holds a running server's latest changes. Without one, `immutable` avoids creating it.
    has_journal = any(path.with_name(path.name + suffix).exists() for suffix in ("-wal", "-journal"))
    uri = f"{path.as_uri()}?mode=ro{'' if has_journal else '&immutable=1'}"
    export: KumaExport = {name: [] for name in TABLE_NAMES}
    try:
        with closing(sqlite3.connect(uri, uri=True, autocommit=False)) as connection:  # one snapshot
            connection.row_factory = sqlite3.Row
            connection.text_factory = partial(bytes.decode, errors="replace")
            names = {
                row[0] for row in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            }
            if "monitor" not in names:
                raise PulseError(
                    "the database has no table `monitor`; if it is a copy, also copy its -wal file"
                )
            require_monitor_limit(connection.execute("SELECT count(*) FROM monitor").fetchone()[0])
            for name in names.intersection(TABLE_NAMES):
                rows = connection.execute(f'SELECT * FROM "{name}"').fetchmany(MAX_ROWS + 1)
                if len(rows) > MAX_ROWS:
                    raise PulseError(f"the table {name} has more than {MAX_ROWS:,} rows")
                export[name] = [dict(row) for row in rows]
    except sqlite3.Error as error:
        raise PulseError(f"cannot read the database: {error}") from None
    return export

"""Backups. A backup is one SQLite file, whether the source is SQLite or PostgreSQL."""

import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

import sqlalchemy as sa
from sqlalchemy import exc

from ...models.common.masking import mask_secrets
from . import copy, engines
from .engines import StoreError

MAX_MIGRATION_BACKUPS = 3


def write_backup(db: sa.Connection, file: Path) -> None:
    """Write the snapshot of the read transaction `db` to `file`, atomically."""
    copy.require_schema_version(db)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".pulse-") as directory:
            temp_file = Path(directory) / "draft.db"
            temp_file.touch(mode=0o600)
            (_copy_pages if db.dialect.name == "sqlite" else _copy_tables)(db, temp_file)
            _verify_integrity(temp_file)
            temp_file.replace(file)
    except (OSError, sqlite3.Error, exc.DBAPIError) as error:
        cause = error.orig if isinstance(error, exc.DBAPIError) else error
        raise StoreError(f"failed to write the backup {file}: {mask_secrets(str(cause))}") from error


def prune_migration_backups(directory: Path) -> None:
    """Delete all but the `MAX_MIGRATION_BACKUPS` pre-migration backups with the highest schema versions."""
    for file in sorted(directory.glob("schema-[0-9][0-9][0-9][0-9].db"))[:-MAX_MIGRATION_BACKUPS]:
        with suppress(OSError):
            file.unlink()


def _copy_pages(db: sa.Connection, temp_file: Path) -> None:
    with closing(sqlite3.connect(temp_file)) as target:
        cast(sqlite3.Connection, db.connection.driver_connection).backup(target)


def _copy_tables(db: sa.Connection, temp_file: Path) -> None:
    engine = engines.create_engine(engines.build_url(temp_file))
    try:
        with engine.begin() as target:
            target.exec_driver_sql("BEGIN")
            copy.copy_database(db, target)
    finally:
        engine.dispose()


def _verify_integrity(temp_file: Path) -> None:
    with closing(sqlite3.connect(temp_file)) as db:
        # Closing also checkpoints, but does not report a full disk.
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (check_result,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if check_result != "ok":
        raise sqlite3.DatabaseError(f"the database is corrupt: {check_result}")

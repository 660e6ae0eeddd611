"""The database connection and its transactions."""

import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from ...models.common.home import Home
from ...models.common.masking import mask_secrets
from ...utils.sqlite_integrity import find_corruption, is_corruption_error
from . import backups, copy, engines, migrate
from .engines import StoreError as StoreError
lazy from .postgres import acquire_write_lock

Db = sa.Connection
"""An open transaction, passed to the functions of this package. Never hold it across a network call."""

WRITE_LOCK_TIMEOUT_S = 60
"""How long a writer waits for the other writers of this process, which may be blocked on the server."""


class Store:
    """Serializes writers, across processes too, so that a transaction can read, decide and write safely."""

    def __init__(self, location: str | Path) -> None:
        """Connect to a URL or a SQLite file without migrating it."""
        self._url = engines.build_url(location)
        self._engine = engines.create_engine(self._url)
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        # SQLite polls its own lock with sleeps, so the threads of one process queue here instead.
        self._write_lock = threading.Lock()
        self._listeners: list[Callable[[set[str]], None]] = []

    @classmethod
    def open_and_migrate(cls, home: Home, url: str | None = None) -> Store:
        try:
            store = cls(url or home.ensure_private_file(home.database.name))
        except OSError as error:
            raise StoreError(f"failed to create the database {home.database}: {error.strerror}") from error
        try:
            store._migrate_schema(home.backups)
        except BaseException:
            store.close()
            raise
        return store

    @property
    def name(self) -> str:
        """The URL, without the password."""
        return engines.redact_url(self._url)

    @contextmanager
    def read_transaction(self) -> Generator[Db]:
        """Open a snapshot as of the first query. It never waits for a writer."""
        with self._open_connection() as db:
            if self._is_sqlite:
                db.exec_driver_sql("BEGIN")
            else:
                db.execution_options(isolation_level="REPEATABLE READ")
            yield db

    @contextmanager
    def write_transaction(self, *, no_timeout: bool = False) -> Generator[Db]:
        """Open a transaction. `no_timeout` lifts PostgreSQL's timeouts, for work on whole tables."""
        with self._acquire_write_lock(), self._open_connection() as db:
            if self._is_sqlite:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                acquire_write_lock(db, no_timeout=no_timeout)
            topics = db.info["topics"] = set[str]()
            yield db
            db.commit()
        if topics:
            for listener in tuple(self._listeners):
                listener(topics)

    def create_backup(self, file: Path) -> None:
        """Write a backup to `file` without blocking writers."""
        with self.read_transaction() as db:
            backups.write_backup(db, file)

    def copy_to(self, target: Store) -> dict[str, int]:
        """Copy all rows into an empty PostgreSQL database, atomically. Return each table's row count."""
        if target._is_sqlite:
            raise StoreError("the target must be PostgreSQL; `pulse db backup` makes a SQLite file")
        # The write transaction is the inner one, so that its errors name the target.
        with self.read_transaction() as source:
            copy.require_schema_version(source)
            with target.write_transaction(no_timeout=True) as db:
                return copy.copy_database(source, db)

    def add_listener(self, listener: Callable[[set[str]], None]) -> Callable[[], None]:
        """Call `listener` with the topics of each commit in this process. Return its removal function."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def require_integrity(self) -> None:
        """Read all of a SQLite file, and raise `StoreError` if it is corrupt."""
        if self._is_sqlite and (cause := find_corruption(Path(self._url.database or ""))):
            raise self._build_corruption_error(cause)

    def _build_corruption_error(self, cause: str) -> StoreError:
        return StoreError(
            f"the database {self.name} is corrupt: {cause}. Move the file and its -wal and -shm files "
            "elsewhere, then restore a backup or start with an empty database."
        )

    @property
    def dialect(self) -> sa.Dialect:
        return self._engine.dialect

    def open_raw_connection(self) -> Any:
        """Detach a driver connection from the pool, so that its settings affect no other caller."""
        connection = self._engine.raw_connection()
        driver = connection.driver_connection
        connection.detach()
        return driver

    def close(self) -> None:
        self._engine.dispose()

    def _migrate_schema(self, backup_directory: Path) -> None:
        latest = migrate.list_versions()[-1]
        with self.read_transaction() as db:
            if migrate.get_version(db) == latest:
                return
        with self.write_transaction(no_timeout=True) as db:
            # Read the version again: another process may have migrated in the meantime.
            if (current := migrate.get_version(db)) not in (None, latest):
                self.create_backup(backup_directory / f"schema-{current}.db")
            migrate.upgrade_schema(db, latest)
        backups.prune_migration_backups(backup_directory)

    @contextmanager
    def _acquire_write_lock(self) -> Generator[None]:
        if not self._write_lock.acquire(timeout=WRITE_LOCK_TIMEOUT_S):
            raise StoreError(f"the database {self.name} failed: write lock timed out")
        try:
            yield
        finally:
            self._write_lock.release()

    @contextmanager
    def _open_connection(self) -> Generator[Db]:
        try:
            with self._engine.connect() as db:
                yield db
        except exc.DBAPIError as error:
            cause = " ".join(mask_secrets(str(error.orig)).split())
            if is_corruption_error(error.orig):
                raise self._build_corruption_error(cause) from error
            raise StoreError(f"the database {self.name} failed: {cause}") from error


def publish_on_commit(db: Db, topic: str) -> None:
    """Trigger this process's workers on `topic` when the transaction commits. Other processes poll."""
    db.info["topics"].add(topic)

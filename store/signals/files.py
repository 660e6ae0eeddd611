"""The last known version of each watched file."""

import os
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from ...models.signals.file_changes import FileVersion
from ..database.connection import Db
from ..database.schema import metadata, upsert_rows

known_files = sa.Table(
    "known_files",
    metadata,
    # Bytes, since a name need not be UTF-8, and SQLite and PostgreSQL sort bytes identically.
    sa.Column("path", sa.LargeBinary, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("modified_ns", sa.BigInteger, nullable=False),
    sa.Column("inode", sa.BigInteger, nullable=False, index=True),
    sqlite_with_rowid=False,
)


def get_versions(db: Db, paths: Collection[str], host: str | None = None) -> dict[str, FileVersion]:
    keys = [_encode_path(path, host) for path in paths]
    return _load_versions(db, host, known_files.select().where(known_files.c.path.in_(keys)))


def find_by_inodes(
    db: Db, inodes: Collection[int], limit: int, host: str | None = None
) -> dict[str, FileVersion]:
    query = known_files.select().where(known_files.c.inode.in_(inodes))
    if host:
        query = query.where(_build_prefix_filter("", "", host))
    return _load_versions(db, host, query.limit(limit))


def list_paths_below(db: Db, directory: str, after: str, limit: int, host: str | None = None) -> list[str]:
    """Return up to `limit` sorted paths under `directory` that follow the path `after`."""
    query = sa.select(known_files.c.path).where(_build_prefix_filter(directory, after, host))
    return [_decode_path(key, host) for key in db.scalars(query.order_by(known_files.c.path).limit(limit))]


def save_versions(db: Db, versions: Mapping[str, FileVersion | None], host: str | None = None) -> None:
    """Upsert `versions`, and delete the paths whose version is None."""
    by_key = {_encode_path(path, host): version for path, version in versions.items()}
    if deleted_keys := [key for key, version in by_key.items() if not version]:
        db.execute(known_files.delete().where(known_files.c.path.in_(deleted_keys)))
    rows = [{"path": key, **version._asdict()} for key, version in by_key.items() if version]
    upsert_rows(db, known_files, rows)


def _build_prefix_filter(directory: str, after: str, host: str | None) -> sa.ColumnElement[bool]:
    start, path = _encode_path(directory.rstrip("/"), host), known_files.c.path
    end = start + b"0"  # "0" is the character after "/"
    return sa.and_(path > max(start + b"/", _encode_path(after, host)), path < end)


def _encode_path(path: str, host: str | None) -> bytes:
    """Prefix `path` with `host`, since two hosts of a pool may have the same path."""
    return os.fsencode(f"{host}:{path}" if host else path)


def _decode_path(key: bytes, host: str | None) -> str:
    return os.fsdecode(key.removeprefix(_encode_path("", host)))


def _load_versions(db: Db, host: str | None, query: sa.Executable) -> dict[str, FileVersion]:
    return {_decode_path(key, host): FileVersion(*version) for key, *version in db.execute(query)}

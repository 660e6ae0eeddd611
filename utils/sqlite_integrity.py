"""Detects a corrupt SQLite file without modifying it."""

import sqlite3
from contextlib import closing
from pathlib import Path

_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_corruption_error(error: BaseException | None) -> bool:
    # The low byte of an extended result code is its primary code.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_CODES


def find_corruption(file: Path) -> str:
    """Read all of `file`, and describe its first corruption. Return "" if it is intact or unreadable."""
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as db:
            (check_result,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        return str(error) if is_corruption_error(error) else ""
    return "" if check_result == "ok" else " ".join(check_result.split())

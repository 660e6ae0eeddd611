"""Returns the space of deleted rows to the file system."""

from .connection import Db


def run_incremental_vacuum(db: Db, max_pages: int) -> int:
    """Free up to `max_pages` SQLite pages, and return the count. PostgreSQL has autovacuum."""
    if db.dialect.name != "sqlite":
        return 0
    page_count = min(db.exec_driver_sql("PRAGMA freelist_count").scalar_one(), max_pages)
    # The driver steps a statement without columns only once, and each step frees one page.
    for _ in range(page_count):
        db.exec_driver_sql("PRAGMA incremental_vacuum(1)")
    return page_count

"""Leases on queue rows. A row is claimed before the work, and marked done after it."""

import os
import socket
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import psutil
import sqlalchemy as sa

from .connection import Db
from .schema import UtcDateTime

UNCLAIMED = {"claimed_by": None, "claimed_until": None}


def build_lease_columns() -> list[sa.Column[Any]]:
    return [sa.Column("claimed_by", sa.String), sa.Column("claimed_until", UtcDateTime)]


def is_unclaimed(table: sa.Table, now: datetime) -> sa.ColumnElement[bool]:
    return sa.or_(table.c.claimed_until.is_(None), table.c.claimed_until <= now)


def is_own_claim(table: sa.Table) -> sa.ColumnElement[bool]:
    return table.c.claimed_by == get_owner_id(os.getpid())


def build_lease(now: datetime, duration: timedelta) -> dict[str, object]:
    """Return the column values that claim a row for this process."""
    return {"claimed_by": get_owner_id(os.getpid()), "claimed_until": now + duration}


def release_dead_leases(db: Db, table: sa.Table) -> None:
    """Release the rows claimed by dead processes of this host, without waiting for the leases to expire."""
    query = sa.select(table.c.claimed_by).distinct().where(table.c.claimed_by != "")
    dead_owners = list(filter(is_owner_dead, db.scalars(query)))
    db.execute(table.update().where(table.c.claimed_by.in_(dead_owners)).values(UNCLAIMED))


@cache
def get_owner_id(pid: int) -> str:
    return f"{socket.gethostname()}/{pid}/{_get_start_time(pid)}"


def _get_start_time(pid: int) -> int:
    # Process ids are reused, especially in containers, so the owner id includes the start time.
    return round((psutil.Process(pid).create_time() - psutil.boot_time()) * 10)


def is_owner_dead(owner: str) -> bool:
    host, pid, start_time = owner.rsplit("/", 2)
    if host != socket.gethostname():
        return False
    try:
        is_reused = abs(_get_start_time(int(pid)) - int(start_time)) > 1
        return is_reused or psutil.Process(int(pid)).status() == "zombie"
    except psutil.NoSuchProcess:
        return True

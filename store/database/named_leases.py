"""Named leases that one process holds at a time, such as the lease to monitor a host.

They use the database's clock, because the clocks of the hosts may differ.
"""

from datetime import datetime, timedelta
from typing import NamedTuple, TypedDict

import sqlalchemy as sa

from ...models.common.times import SECOND, get_utc_now
from .connection import Db
from .key_value import StateMap

LEASE_DURATION = 30 * SECOND
LEADER_LEASE = "lead"
"""Held by the one host that runs chat connections, reminders and host liveness checks for the pool."""


class _StoredLease(TypedDict):
    holder: str
    at: datetime


_LEASES = StateMap("lease/", _StoredLease)


class Lease(NamedTuple):
    holder: str
    """Empty after a release."""
    age: timedelta
    """The time since the last renewal. A renewal in the future counts as equally far in the past."""

    @property
    def is_held(self) -> bool:
        return bool(self.holder) and self.age < LEASE_DURATION


def get_host_lease_name(host: str) -> str:
    return f"host/{host}"


def get_lease(db: Db, name: str) -> Lease | None:
    stored = _LEASES.get(db, name)
    return Lease(stored["holder"], abs(_get_database_time(db) - stored["at"])) if stored else None


def is_held(db: Db, name: str) -> bool:
    lease = get_lease(db, name)
    return bool(lease and lease.is_held)


def acquire_lease(db: Db, name: str, holder: str) -> bool:
    """Acquire or renew the lease. Return False if another holder has it."""
    lease = get_lease(db, name)
    if lease and lease.is_held and lease.holder != holder:
        return False
    _LEASES.put(db, name, {"holder": holder, "at": _get_database_time(db)})
    return True


def release_lease(db: Db, name: str, holder: str) -> None:
    if (lease := get_lease(db, name)) and lease.holder == holder:
        _LEASES.put(db, name, {"holder": "", "at": _get_database_time(db)})


def initialize_lease(db: Db, name: str) -> None:
    """Create the lease without a holder, so that its age shows how long nobody has acquired it."""
    acquire_lease(db, name, "")


def _get_database_time(db: Db) -> datetime:
    if db.dialect.name == "sqlite":
        return get_utc_now()
    return db.execute(sa.select(sa.func.clock_timestamp())).scalar_one()

"""Renews a named lease for as long as this process runs."""

from contextlib import suppress
from math import inf
from time import monotonic

from ...store import Store, StoreError
from ...store.database import named_leases
from ...tasks.runtime.periodic_worker import PeriodicWorker

RENEW_INTERVAL_S = 5.0


class LeaseRenewer:
    """Once started, it acquires the lease whenever the lease is free."""

    def __init__(self, store: Store, name: str, holder: str) -> None:
        self.is_held_by_other = False
        """Whether another holder had the lease at the last attempt."""
        self._store, self._name, self._holder = store, name, holder
        self._renewed_at = -inf
        self._worker = PeriodicWorker(f"lease-{name}", self._renew_lease, store)

    @property
    def is_held(self) -> bool:
        """It turns False shortly before the lease expires, so that two holders never overlap."""
        return monotonic() - self._renewed_at < named_leases.LEASE_DURATION.total_seconds() - RENEW_INTERVAL_S

    def try_acquire(self) -> bool:
        requested_at = monotonic()
        with self._store.write_transaction() as db:
            acquired = named_leases.acquire_lease(db, self._name, self._holder)
        self._renewed_at, self.is_held_by_other = requested_at if acquired else -inf, not acquired
        return acquired

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()
        self._renewed_at = -inf
        with suppress(StoreError), self._store.write_transaction() as db:  # otherwise it expires
            named_leases.release_lease(db, self._name, self._holder)

    def _renew_lease(self) -> float:
        self.try_acquire()
        return RENEW_INTERVAL_S

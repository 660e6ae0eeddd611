"""Probes a `ping` check soon after its ping, whichever process has received it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from ...store import Store
from ...store.checks import pings
from ..checks import Check
from ..runtime.periodic_worker import PeriodicWorker
from .probe import MAX_PROBES_PER_SECOND

POLL_INTERVAL_S = 1.0
MAX_ROUTINE_PROBES = 10
"""The number of probes in one poll for pings that change no status. Other such checks wait for their turn."""


class PingTrigger:
    """Its thread exists only while there are ping checks."""

    def __init__(
        self, store: Store, is_failing: Callable[[str], bool], probe_now: Callable[[Iterable[str]], None]
    ) -> None:
        self._store, self._is_failing, self._probe_now = store, is_failing, probe_now
        self._names: set[str] = set()
        self._probed_counts: dict[str, int] | None = None
        """The ping count at each check's latest extra probe, least recently probed first."""
        self._worker: PeriodicWorker | None = None

    def set_checks(self, checks: Mapping[str, Check]) -> None:
        self._names = {name for name, check in checks.items() if check.type == "ping"}
        if not self._names:
            self.stop()
        elif not self._worker:
            self._worker = PeriodicWorker("ping-trigger", self.run_iteration, self._store)
            self._worker.start()

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def run_iteration(self) -> float:
        with self._store.read_transaction() as db:
            revisions = pings.REVISIONS.get_all(db)
        if self._probed_counts is None:  # a newly scheduled check is probed anyway
            self._probed_counts = {name: count for name, (count, _) in revisions.items()}
        counts = self._probed_counts
        pinged = [
            name
            for name in (*(revisions.keys() - counts.keys()), *counts)
            if name in self._names and name in revisions and revisions[name][0] != counts.get(name)
        ]
        urgent = (name for name in pinged if revisions[name][1] != self._is_failing(name))
        selected = dict.fromkeys([*islice(urgent, MAX_PROBES_PER_SECOND), *pinged[:MAX_ROUTINE_PROBES]])
        for name in selected:
            counts.pop(name, None)
            counts[name] = revisions[name][0]
        self._probe_now(selected)
        return POLL_INTERVAL_S

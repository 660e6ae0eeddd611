"""Records changes in the background. No error or delay here affects the checks."""

from collections import deque
from collections.abc import Collection
from contextlib import suppress

from ...models.checks.readings import Reading
from ...models.common.times import get_utc_now
from ...models.snapshots.instances import Instances, list_instance_changes, merge_instances
from ...store import StoreError, changes
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .config_files import prune_snapshots
from .scan import scan_changes

SCAN_INTERVAL_S = 30.0
MAX_PENDING_READINGS = 1000


class ChangeMonitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._checks: frozenset[str] = frozenset()
        self._pruned_config: object = None
        self._latest: dict[str, Instances] = {}
        self._pending: deque[tuple[str, Instances, Instances]] = deque(maxlen=MAX_PENDING_READINGS)
        """The check, and its instances in two consecutive readings."""
        self._scanner = PeriodicWorker("change-scanner", self._scan_host, runtime.store)
        self._recorder = PeriodicWorker("restart-recorder", self.record_restarts, runtime.store)

    def start(self) -> None:
        self._scanner.start()
        self._recorder.start()

    def stop(self) -> None:
        self._scanner.stop()
        self._recorder.stop()
        with suppress(StoreError):
            self.record_restarts()

    def set_checks(self, names: Collection[str]) -> None:
        self._checks = frozenset(names)
        self._scanner.trigger_now()

    def add_reading(self, check: str, reading: Reading) -> None:
        """Queue the instances of `reading` if one is new. Does not use the database."""
        if not reading.instances:
            return
        previous = self._latest.get(check, {})
        self._latest[check] = merge_instances(previous, reading.instances)
        if any(
            name not in previous or previous[name].id != item.id for name, item in reading.instances.items()
        ):
            self._pending.append((check, previous, reading.instances))
            self._recorder.trigger_now()

    def record_restarts(self) -> float:
        while self._pending:
            check, previous, current = self._pending[0]
            with self._runtime.store.write_transaction() as db:
                stored = changes.INSTANCES.get(db, check) or {}
                # The previous reading is more recent, unless another process has stored a later instance.
                known = {
                    name: previous[name] if name in previous and previous[name].id == item.id else item
                    for name, item in stored.items()
                }
                for change in list_instance_changes(check, known, current, get_utc_now()):
                    changes.add_change(db, change)
                changes.INSTANCES.put(db, check, merge_instances(stored, current))
            self._pending.popleft()
        return SCAN_INTERVAL_S

    def _scan_host(self) -> float:
        if not self._checks:
            return SCAN_INTERVAL_S
        runtime, resolved = self._runtime, self._runtime.resolved
        scan_changes(runtime, self._checks)
        if resolved is not self._pruned_config:
            prune_snapshots(runtime)
            with runtime.store.read_transaction() as db:
                removed = changes.INSTANCES.get_all(db).keys() - resolved.checks.keys()
            for check in removed:
                with runtime.store.write_transaction() as db:
                    changes.INSTANCES.delete(db, check)
            self._pruned_config = resolved
        return SCAN_INTERVAL_S

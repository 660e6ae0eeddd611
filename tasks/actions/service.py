"""Runs the actions of this host in the background."""

from collections.abc import Callable, Collection
from contextlib import suppress

from ...store import StoreError, actions
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .runner import ActionRunner


class ActionService:
    def __init__(self, runtime: Runtime, probe_checks: Callable[[Collection[str]], None]) -> None:
        self._runner = ActionRunner(runtime, probe_checks, lambda: self._worker.trigger_now())
        self._worker = PeriodicWorker("actions", self._runner.advance_runs, runtime.store, [actions.TOPIC])

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()
        with suppress(StoreError):  # the next start reports the runs as unknown
            self._runner.stop()

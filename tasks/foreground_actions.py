"""Waits for an approved run. Without `pulse up` or workers, this process runs and verifies it."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack

from ..models.actions.runs import ActionRun, RunState
from ..models.common.times import SECOND
from ..models.deployment_names import PULSE
from ..store import StoreError, actions, pause_state
from ..store.notifications import outbox
from ..utils.pid_lock import PidLock
from .actions.runner import ActionRunner
from .monitor.service import CheckService
from .pool import is_served
from .runtime.context import Runtime
from .triage import run_triage
lazy from .pipeline import drain_queues

POLL_INTERVAL_S = 0.25
STORE_OUTAGE_MARGIN_S = 60
SEND_TIMEOUT = 30 * SECOND
PROBE_LOCK_FILE = "action-probes.lock"


def follow_run(runtime: Runtime, run: ActionRun, on_progress: Callable[[ActionRun], None]) -> ActionRun:
    """Return `run` once it is finished. `on_progress` receives each earlier state that it enters."""
    if run.state is RunState.FINISHED:
        return run
    observer = ActionRunner(runtime)
    with ExitStack() as stack:
        prober = _LocalProber(runtime, stack)
        executor = ActionRunner(runtime, prober.probe_checks, run_key=run.key)
        stack.callback(executor.stop)
        is_local, accessed_at = False, time.monotonic()
        while run.state is not RunState.FINISHED:
            # Once local, it stays so: only this process can collect the result of a command that it started.
            previous = run
            try:
                is_local = is_local or not is_served(runtime)
                (executor if is_local else observer).advance_runs()
                prober.triage_alerts()
                with runtime.store.read_transaction() as db:
                    run, accessed_at = actions.get_run(db, run.key) or run, time.monotonic()
            except StoreError:
                # Exiting would kill a running command, and the action may be restarting the database.
                if time.monotonic() - accessed_at > run.timeout.total_seconds() + STORE_OUTAGE_MARGIN_S:
                    raise
            if run.state is previous.state:
                time.sleep(POLL_INTERVAL_S)
            elif run.state is not RunState.FINISHED:
                on_progress(run)
    with runtime.store.read_transaction() as db:
        has_unsent = bool(outbox.list_pending(db))
    if has_unsent and not is_served(runtime):
        drain_queues(runtime, SEND_TIMEOUT)
    return run


class _LocalProber:
    """Runs the checks from the first request for a probe, until `stack` is closed."""

    def __init__(self, runtime: Runtime, stack: ExitStack) -> None:
        self._runtime, self._stack = runtime, stack
        self._service: CheckService | None = None

    def probe_checks(self, names: Collection[str]) -> None:
        # Two processes that record the same check would each confirm its transitions.
        lock = PidLock(self._runtime.home.path / PROBE_LOCK_FILE)
        if not self._service and not is_served(self._runtime) and lock.acquire_lock(timeout_s=0):
            self._stack.callback(lock.release_lock)
            with self._runtime.store.read_transaction() as db:
                is_paused = pause_state.is_paused(db, PULSE)
            service = CheckService(self._runtime)
            service.apply_config(paused=is_paused)
            service.start()
            self._stack.callback(service.stop)
            self._service = service
        if self._service:
            self._service.probe_now(names)

    def triage_alerts(self) -> None:
        if self._service:
            run_triage(self._runtime, wait_for_batch=False)

"""Runs flows while Prefect is unavailable.

Prefect and the fallback both claim a run before they call the flow's function, so only one of them does.
The claim is a lock for an on-demand run, and a database row for a scheduled run.
"""

import logging
import threading
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

from prefect.client.schemas.objects import FlowRun

from ...flows import RunContext, current_run_context
from ...models.common.masking import mask_secrets
from ...models.common.run_result import RunResult
from ...models.common.text import format_exception
from ...models.common.times import DAY, MINUTE, get_utc_now
from ...models.deployment_names import BRIEFING, PULSE
from ...store import events, pause_state, scheduled_runs
from ...tasks.orchestration.client import format_api_error
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from ...utils.threads import run_in_thread
from ..catalogue import DeploymentSpec, build_deployments, find_deployment

log = logging.getLogger(__name__)

FLOW_START_TIMEOUT_S = 3
"""How long an on-demand run, such as a diagnosis, waits for Prefect to start it."""
OUTAGE_DELAY = MINUTE
"""How long an outage lasts before schedules fall back. After a shorter one, Prefect catches up by itself."""
POLL_INTERVAL_S = 5


class FlowLauncher(Protocol):
    def is_ready(self) -> bool: ...

    def run_flow(self, name: str, parameters: dict[str, Any], run_name: str, context: RunContext) -> None:
        """Run the deployment `name` through Prefect, and return when the run has ended."""


def run_without_prefect(
    deployment: DeploymentSpec, parameters: dict[str, Any], context: RunContext
) -> RunResult:
    """Call the flow's function in this thread. An exception becomes a failed result."""
    try:
        with current_run_context.set(context):
            return deployment.load_flow().fn(**deployment.parameters | parameters)
    except Exception as error:
        return RunResult("Failed", mask_secrets(format_exception(error)))


def run_with_fallback(
    runtime: Runtime, launcher: FlowLauncher | None, name: str, parameters: dict[str, Any], run_name: str
) -> None:
    """Run a deployment now: through Prefect if it starts within `FLOW_START_TIMEOUT_S`, else without it."""
    context = RunContext(claim=partial(threading.Lock().acquire, blocking=False))
    if launcher and launcher.is_ready():
        prefect_run = run_in_thread(lambda: launcher.run_flow(name, parameters, run_name, context))
        if wait([prefect_run], FLOW_START_TIMEOUT_S).done and (error := prefect_run.exception()):
            log.debug("Prefect did not run %s: %s", name, format_api_error(error))
        if not context.claim():
            wait([prefect_run])
            return
    _run_and_record(runtime, find_deployment(runtime.resolved, name), parameters, context)


def claim_prefect_run(runtime: Runtime, name: str, run: FlowRun) -> bool:
    """Return whether Prefect may execute `run`: False if it is a late run that the fallback has covered."""
    if not (run.auto_scheduled and run.expected_start_time):
        return True
    due_at = datetime.fromtimestamp(run.expected_start_time.timestamp(), UTC)
    with runtime.store.write_transaction() as db:
        return scheduled_runs.claim_for_prefect(db, name, min(due_at, get_utc_now()))


def record_failure(runtime: Runtime, name: str, message: str | None, **data: Any) -> None:
    text = mask_secrets(f"A run of {name} failed: {message}")
    with runtime.store.write_transaction() as db:
        events.add_event(db, "run.failed", name, text, get_utc_now(), **data)


def _run_and_record(
    runtime: Runtime, deployment: DeploymentSpec, parameters: dict[str, Any], context: RunContext
) -> None:
    if (result := run_without_prefect(deployment, parameters, context)).is_failed:
        record_failure(runtime, deployment.name, result.message)


class FallbackScheduler:
    """Starts scheduled runs during an outage. Of a deployment's missed runs, it starts only the latest."""

    def __init__(self, runtime: Runtime, launcher: FlowLauncher) -> None:
        self._runtime, self._launcher = runtime, launcher
        self._started_at = get_utc_now()
        self._last_ready_at: datetime | None = None
        self._runs: dict[str, Future[None]] = {}
        self._context = RunContext(scheduled=True)
        self._worker = PeriodicWorker("fallback", self.run_iteration, runtime.store)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()
        self._context.stop.set()
        wait(self._runs.values(), timeout=3)

    def run_iteration(self) -> float:
        now = get_utc_now()
        # These are in the future after the clock was set back.
        self._started_at = min(self._started_at, now)
        self._last_ready_at = self._last_ready_at and min(self._last_ready_at, now)
        if self._launcher.is_ready():
            self._last_ready_at = now
        elif now - (self._last_ready_at or self._started_at) >= OUTAGE_DELAY:
            for name, deployment in build_deployments(self._runtime.resolved).items():
                is_running = name in self._runs and not self._runs[name].done()
                # The scheduled run of `pulse` only displays the checks' status in Prefect's UI.
                if name != PULSE and not is_running and self._claim_due_run(deployment, now):
                    run = partial(_run_and_record, self._runtime, deployment, {}, self._context)
                    self._runs[name] = run_in_thread(run)
        return POLL_INTERVAL_S

    def _claim_due_run(self, deployment: DeploymentSpec, now: datetime) -> bool:
        name, store = deployment.name, self._runtime.store
        with store.read_transaction() as db:
            last_due_at = scheduled_runs.get_last_due_time(db, name)
        # Prefect handled what was due before the outage, which is detected up to a minute late.
        outage_start = self._last_ready_at and self._last_ready_at - MINUTE
        since = max(max(filter(None, (last_due_at, outage_start)), default=self._started_at), now - DAY)
        due_times = [
            time for schedule in deployment.schedules for time in schedule.list_run_times(since, now)
        ]
        if not due_times:
            return False
        with store.write_transaction() as db:
            # A paused run is claimed too, so that it is not caught up after a resume.
            if not scheduled_runs.claim_for_fallback(db, name, max(due_times)) or pause_state.is_paused(
                db, name
            ):
                return False
            event_type = "briefing.plain" if name == BRIEFING else "run.fallback"
            events.add_event(db, event_type, name, f"Prefect is unavailable, so {name} runs without it.", now)
        return True

"""Runs flows in threads of this process. Prefect's own runner costs 1.7 CPU-seconds and 90 MB per run."""

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

import psutil
from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import TERMINAL_STATES, FlowRun, State, StateType
from prefect.client.schemas.responses import SetStateStatus
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.flow_engine import run_flow

from ...flows import RunContext, current_run_context
from ...models.common.text import format_count
from ...models.common.times import MINUTE, get_utc_now
from ...models.deployment_names import PULSE
from ...store import events, pause_state
from ...tasks.orchestration.client import build_start_time_filter, format_api_error, use_endpoint
from ...tasks.orchestration.environment import Endpoint
from ...tasks.orchestration.patches import disable_suspension
from ...tasks.runtime.context import Runtime
from ..catalogue import DeploymentSpec, build_deployments
from ..registration import RegisteredDeployments
from ..services.fallback import claim_prefect_run, record_failure

log = logging.getLogger(__name__)

READY_REPORT_INTERVAL_S = 45
"""Prefect shows a deployment as not ready if no runner has polled for its runs in 60 s."""
_ACTIVE_STATES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


@dataclass(frozen=True)
class FlowJob:
    deployment: DeploymentSpec
    context: RunContext
    done: threading.Event


class ThreadRunner:
    def __init__(self, runtime: Runtime, endpoint: Endpoint, client: SyncPrefectClient) -> None:
        self._runtime, self._endpoint, self._client = runtime, endpoint, client
        self.has_backlog = False
        """Whether the last poll left a due run waiting for a concurrency slot."""
        self._jobs: dict[UUID, FlowJob] = {}
        self._ready_reported_at = float("-inf")

    def launch_run(
        self,
        deployment: DeploymentSpec,
        deployment_id: UUID,
        parameters: dict[str, Any],
        context: RunContext,
        run_name: str | None = None,
    ) -> tuple[UUID, FlowJob]:
        """Start a run now, bypassing Prefect's queue."""
        with use_endpoint(self._endpoint):
            run = self._client.create_flow_run_from_deployment(
                deployment_id, parameters=parameters, name=run_name, state=states.Pending()
            )
        return run.id, self._start_job(deployment, run, context)

    @property
    def monitor_jobs(self) -> list[FlowJob]:
        return [job for job in list(self._jobs.values()) if job.context.is_monitor_run]

    def poll_runs(self, registered: RegisteredDeployments) -> None:
        """Start due runs, and finalize cancelled and abandoned ones. Call it inside `use_endpoint`."""
        desired = build_deployments(self._runtime.resolved)
        by_id = {response.id: desired[name] for name, response in registered.items() if name in desired}
        now, jobs = get_utc_now(), self._jobs.copy()
        if time.monotonic() - self._ready_reported_at >= READY_REPORT_INTERVAL_S:
            self._client.get_scheduled_flow_runs_for_deployments(list(by_id), scheduled_before=now, limit=1)
            self._ready_reported_at = time.monotonic()
        runs = self._client.read_flow_runs(
            flow_run_filter=filters.FlowRunFilter(
                deployment_id=filters.FlowRunFilterDeploymentId(any_=list(by_id)),
                state=filters.FlowRunFilterState(
                    type=filters.FlowRunFilterStateType(any_=[StateType.SCHEDULED, *_ACTIVE_STATES])
                ),
                expected_start_time=build_start_time_filter(now),
            ),
            sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        )
        jobs |= self._jobs
        self.has_backlog = False
        for run in runs:
            if run.state_type in _ACTIVE_STATES:
                self._reconcile_run(run, jobs.get(run.id), now)
        for run_id in jobs.keys() - {run.id for run in runs}:
            if jobs[run_id].context.is_monitor_run and not is_run_active(self._client, run_id):
                jobs[run_id].context.stop.set()
        for deployment_id, deployment in by_id.items():
            due_runs = [run for run in runs if run.deployment_id == deployment_id and _is_due(run)]
            if due_runs:
                self._start_due(deployment, due_runs)

    def stop(self, timeout_s: float) -> None:
        """Ask every run to stop, and wait at most `timeout_s` in total."""
        jobs, deadline = list(self._jobs.values()), time.monotonic() + timeout_s
        for job in jobs:
            job.context.stop.set()
        for job in jobs:
            job.done.wait(max(deadline - time.monotonic(), 0))

    def _start_due(self, deployment: DeploymentSpec, due_runs: list[FlowRun]) -> None:
        with self._runtime.store.read_transaction() as db:
            paused = pause_state.is_paused(db, deployment.name)
        kept_runs, dropped_runs = partition_due_runs(due_runs, paused=paused)
        for run in dropped_runs:
            self._client.delete_flow_run(run.id)
        if dropped_runs:
            reason = "it is paused" if paused else "only the latest is caught up"
            name, run_count = deployment.name, len(dropped_runs)
            text = f"Dropped {format_count(run_count, 'late run')} of {name}: {reason}."
            with self._runtime.store.write_transaction() as db:
                events.add_event(db, "run.dropped", name, text, get_utc_now(), runs=run_count)
        active_counts = Counter(
            job.deployment.name for job in list(self._jobs.values()) if not job.context.is_monitor_run
        )
        capacity = max(deployment.concurrency_limit - active_counts[deployment.name], 0)
        self.has_backlog |= len(kept_runs) > capacity
        for run in kept_runs[:capacity]:
            # Prefect accepts only one runner's transition to Pending.
            response: Any = self._client.set_flow_run_state(run.id, states.Pending())
            if response.status == SetStateStatus.ACCEPT:
                replaces_monitor = deployment.name == PULSE and run.auto_scheduled
                for job in self.monitor_jobs if replaces_monitor else []:
                    job.context.stop.set()
                claim = partial(claim_prefect_run, self._runtime, deployment.name, run)
                context = RunContext(replaces_monitor, scheduled=run.auto_scheduled, claim=claim)
                self._start_job(deployment, run.model_copy(update={"state": response.state}), context)

    def _reconcile_run(self, run: FlowRun, job: FlowJob | None, now: datetime) -> None:
        cancelling = run.state_type == StateType.CANCELLING
        if job:
            if cancelling:
                job.context.stop.set()
        elif self._is_abandoned(run, now):
            message = "The run's process exited or lost its connection to Prefect."
            final_state: State[Any] = states.Cancelled() if cancelling else states.Crashed(message=message)
            # Not forced, so that a run that has just finished keeps its state.
            self._client.set_flow_run_state(run.id, final_state)

    def _is_abandoned(self, run: FlowRun, now: datetime) -> bool:
        if not run.infrastructure_pid:
            return not run.work_pool_id and run.updated is not None and now - run.updated > MINUTE
        scheme, _, location = run.infrastructure_pid.partition(":")
        host, _, pid = location.rpartition(":")
        # A container's host name changes at each start, but only Pulse uses its local server.
        is_local = self._endpoint.is_local or host == socket.gethostname()
        if scheme != "pulse" or not pid.isdecimal() or not is_local:
            return False
        return int(pid) == os.getpid() or not _is_process_alive(int(pid), since=run.updated or now)

    def _start_job(self, deployment: DeploymentSpec, run: FlowRun, context: RunContext) -> FlowJob:
        job = self._jobs[run.id] = FlowJob(deployment, context, threading.Event())
        threading.Thread(
            target=self._execute_job, args=[run, job], name=f"pulse-flow-{deployment.name}", daemon=True
        ).start()
        return job

    def _execute_job(self, run: FlowRun, job: FlowJob) -> None:
        current_run_context.set(job.context)
        try:
            with use_endpoint(self._endpoint):
                owner = f"pulse:{socket.gethostname()}:{os.getpid()}"
                if job.context.is_monitor_run:
                    run.name = f"monitor run {datetime.now(self._runtime.config.timezone):%Y-%m-%d %H:%M}"
                self._client.update_flow_run(run.id, name=run.name, infrastructure_pid=owner)
                state: Any = run_flow(
                    job.deployment.load_flow(), disable_suspension(run), return_type="state"
                )
            if state.is_failed():
                record_failure(self._runtime, job.deployment.name, state.message, run=run.id)
        except (Exception, Abort, Pause) as error:
            # Prefect is unavailable or aborted the run. The next successful poll finalizes its state.
            log.debug("Run %s ended without Prefect: %s", run.name, format_api_error(error))
        finally:
            del self._jobs[run.id]
            job.done.set()


def is_run_active(client: SyncPrefectClient, run_id: UUID) -> bool:
    """Return False if the run was deleted, or has a final state."""
    try:
        return client.read_flow_run(run_id).state_type not in TERMINAL_STATES
    except ObjectNotFound:
        return False


def partition_due_runs(due_runs: Iterable[FlowRun], *, paused: bool) -> tuple[list[FlowRun], list[FlowRun]]:
    """Split a deployment's due runs, given oldest first, into those to start and those to drop.

    A schedule catches up only once, however long the machine was suspended. Manual runs are never dropped.
    """
    due_runs = list(due_runs)
    scheduled = [run for run in due_runs if run.auto_scheduled]
    dropped_runs = scheduled if paused else scheduled[:-1]
    dropped_ids = {run.id for run in dropped_runs}
    return [run for run in due_runs if run.id not in dropped_ids], dropped_runs


def _is_due(run: FlowRun) -> bool:
    start = run.next_scheduled_start_time
    return run.state_type == StateType.SCHEDULED and (start is None or start <= get_utc_now())


def _is_process_alive(pid: int, since: datetime) -> bool:
    try:
        process = psutil.Process(pid)
        # After a reboot, the PID may belong to a process that started after the run.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= since.timestamp() + 1
    except psutil.NoSuchProcess:
        return False

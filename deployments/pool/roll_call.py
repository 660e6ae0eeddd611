"""The `pulse` flow of a work pool, which runs on any worker. prefect.yaml names this module."""

from ...models.common.run_result import RunResult
from ...models.common.times import MINUTE
from ...models.deployment_names import PULSE
from ...store import pause_state
from ...store.checks import states
from ...tasks.dashboard import format_status_counts
from ...tasks.monitor.service import CheckService
from ...tasks.pipeline import drain_queues
from ...tasks.pool import build_liveness_checks, has_leader
from ...tasks.runtime.context import Runtime
from ...tasks.triage import run_triage
from .. import registration
from ..incident_publisher import IncidentPublisher
from ..pause_state import sync_pause_states
from . import failover_runs
from .bootstrap import WorkerRunContext, load_worker_runtime, worker_flow
from .remote_requests import probe_all_hosts


@worker_flow("pulse")
def pulse() -> RunResult:
    """Make every host probe its checks now. If no host is monitoring, send an alert about that."""
    context = WorkerRunContext.get_current()
    failover_runs.postpone_run(context.client, context.deployment_id, failover_runs.LIVENESS_RUN)
    runtime, registered = load_worker_runtime(context), registration.read_deployments(context.client)
    failover_runs.start_missing_host_runs(context.client, runtime, registered)
    if not (is_leader_alive := has_leader(runtime)):
        sync_pause_states(context.client, runtime.store, registered)
        _run_leader_tasks_once(runtime)
        IncidentPublisher(runtime, context.client).run_iteration()
    if context.run.auto_scheduled or context.run.name == failover_runs.LIVENESS_RUN.name:
        return RunResult(
            "Completed", "A host is the leader." if is_leader_alive else "No host is monitoring."
        )
    offline = probe_all_hosts(runtime)
    with runtime.store.read_transaction() as db:
        summary = f"{format_status_counts(states.get_states(db).values())}."
    if offline:
        return RunResult("Failed", f"{', '.join(offline)} did not respond. {summary}")
    return RunResult("Completed", summary)


def _run_leader_tasks_once(runtime: Runtime) -> None:
    """Run the host liveness checks and deliver their alerts, as the leader would."""
    with runtime.store.read_transaction() as db:
        paused = pause_state.is_paused(db, PULSE)
    if not paused:
        CheckService(runtime, lambda runtime: build_liveness_checks(runtime.config)).run_once()
    run_triage(runtime, wait_for_batch=False)
    drain_queues(runtime, MINUTE)

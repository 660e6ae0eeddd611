"""The leader's Prefect maintenance: pause states, standby runs, late runs, references and schedules."""

from math import inf
from time import monotonic

from prefect.client.orchestration import SyncPrefectClient

from ...models.common.times import MINUTE, get_utc_now
from ...models.deployment_names import PULSE
from ...store import pause_state
from ...tasks.runtime.context import Runtime
from .. import registration
from ..pause_state import sync_pause_states
from ..references import ReferenceRepairer
from ..runner.connection import POLL_INTERVAL_S
from ..runner.thread_runner import partition_due_runs
from . import failover_runs, placement


class LeaderTasks:
    def __init__(self, runtime: Runtime, client: SyncPrefectClient) -> None:
        self._runtime, self._client = runtime, client
        self._references = ReferenceRepairer(client, runtime.store)
        self._next_maintenance_at = -inf

    def run_iteration(self) -> float:
        registered = registration.read_deployments(self._client)
        sync_pause_states(self._client, self._runtime.store, registered)
        if monotonic() >= self._next_maintenance_at and PULSE in registered:
            failover_runs.postpone_run(self._client, registered[PULSE].id, failover_runs.LIVENESS_RUN)
            failover_runs.start_missing_host_runs(self._client, self._runtime, registered)
            self._prune_late_runs(registered)
            self._references.repair_if_due(registered)
            if deployed := self._runtime.deployed_config:
                desired = placement.build_pool_deployments(self._runtime.resolved, deployed.pool)
                registration.restore_schedules(self._client, desired, registered)
            self._next_maintenance_at = monotonic() + failover_runs.POSTPONE_INTERVAL_S
        return POLL_INTERVAL_S

    def _prune_late_runs(self, registered: registration.RegisteredDeployments) -> None:
        """Delete outdated late runs. A returning worker would start a process for each."""
        late = failover_runs.list_flow_runs(
            self._client,
            [deployment.id for deployment in registered.values()],
            state=failover_runs.SCHEDULED_FILTER,
            expected_start_time={"before_": get_utc_now() - MINUTE},
        )
        with self._runtime.store.read_transaction() as db:
            paused = pause_state.list_paused(db)
        for name, deployment in registered.items():
            runs = (run for run in late if run.deployment_id == deployment.id)
            for run in partition_due_runs(runs, paused=name in paused)[1]:
                self._client.delete_flow_run(run.id)

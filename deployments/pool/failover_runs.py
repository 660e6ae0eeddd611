"""Standby runs, which start only when no live host is left to postpone them.

A schedule would cost a process per tick, and leave a backlog after an outage. Postponing costs one request.
"""

from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort

from ...models.common.times import SECOND, get_utc_now
from ...models.pool import get_host_deployment_name
from ...store.database import named_leases
from ...tasks.runtime.context import Runtime
from ..registration import RegisteredDeployments

POSTPONE_INTERVAL_S = 25
SCHEDULED_FILTER = {"type": {"any_": [StateType.SCHEDULED]}}


class StandbyRun(NamedTuple):
    name: str
    delay: timedelta


FAILOVER_RUN = StandbyRun("failover run", 70 * SECOND)
"""Replaces a host's monitor run."""
REPLACEMENT_RUN = FAILOVER_RUN._replace(delay=timedelta())
"""The same run, due now, for a monitor run that is about to stop."""
LIVENESS_RUN = StandbyRun("liveness check", 120 * SECOND)
"""Sends an alert when no host is monitoring."""


def postpone_run(client: SyncPrefectClient, deployment_id: UUID, standby: StandbyRun) -> None:
    """Ensure that exactly one `standby` run is scheduled, `standby.delay` from now."""
    state = states.Scheduled(scheduled_time=get_utc_now() + standby.delay)
    scheduled = _list_scheduled_runs(client, deployment_id, standby)
    for surplus in scheduled[1:]:
        client.delete_flow_run(surplus.id)
    if scheduled:
        client.set_flow_run_state(scheduled[0].id, state)
    else:
        client.create_flow_run_from_deployment(deployment_id, name=standby.name, state=state)


def start_missing_host_runs(
    client: SyncPrefectClient, runtime: Runtime, registered: RegisteredDeployments
) -> None:
    """Create a failover run for each host that has neither a monitor run nor a scheduled one."""
    for host in runtime.config.effective_hosts:
        with runtime.store.read_transaction() as db:
            is_alive = named_leases.is_held(db, named_leases.get_host_lease_name(host))
        deployment = registered.get(get_host_deployment_name(host))
        if deployment and not is_alive and not _list_scheduled_runs(client, deployment.id, FAILOVER_RUN):
            client.create_flow_run_from_deployment(deployment.id, name=FAILOVER_RUN.name)


def list_flow_runs(
    client: SyncPrefectClient, deployment_ids: list[UUID], **criteria: object
) -> list[FlowRun]:
    """Return the runs that match `criteria`, which are `FlowRunFilter` fields, oldest first."""
    query = filters.FlowRunFilter.model_validate({"deployment_id": {"any_": deployment_ids}} | criteria)
    return client.read_flow_runs(flow_run_filter=query, sort=FlowRunSort.EXPECTED_START_TIME_ASC)


def _list_scheduled_runs(
    client: SyncPrefectClient, deployment_id: UUID, standby: StandbyRun
) -> list[FlowRun]:
    return list_flow_runs(client, [deployment_id], state=SCHEDULED_FILTER, name={"any_": [standby.name]})

"""Makes Prefect's deployments and block types match the catalogue."""

import hashlib
from collections.abc import Mapping
from datetime import timedelta

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import DeploymentSort
from prefect.exceptions import ObjectLimitReached

from ..blocks import list_block_classes
from ..models.common.base import PulseError
from ..models.schedules.schedule import Schedule
from ..store import pause_state
from ..store.clock import SCHEDULES_OUTDATED
from ..tasks.orchestration.client import format_api_error
from ..tasks.orchestration.environment import TAG
from ..tasks.runtime.context import Runtime
from .catalogue import DeploymentSpec, build_deployments

RegisteredDeployments = Mapping[str, DeploymentResponse]
"""Pulse's deployments as registered in Prefect, by name."""

PAGE_SIZE = 200


def read_deployments(client: SyncPrefectClient) -> RegisteredDeployments:
    tag_filter = DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG]))
    existing: list[DeploymentResponse] = []
    while True:
        page = client.read_deployments(
            deployment_filter=tag_filter, sort=DeploymentSort.NAME_ASC, offset=len(existing), limit=PAGE_SIZE
        )
        existing += page
        if len(page) < PAGE_SIZE:
            return {deployment.name: deployment for deployment in existing}


def reconcile_deployments(
    client: SyncPrefectClient, runtime: Runtime, desired: Mapping[str, DeploymentSpec] | None = None
) -> RegisteredDeployments:
    """Create, update and delete deployments to match `desired`. If nothing differs, it makes one request."""
    desired, existing = desired or build_deployments(runtime.resolved), read_deployments(client)
    _reset_outdated_runs(client, runtime, existing)
    # Registering resets upcoming runs and the user's edits, so only changed deployments are registered.
    versions = {name: deployment.version for name, deployment in existing.items()}
    stale = [
        spec
        for name, spec in desired.items()
        if versions.get(name) != _compute_version(spec) or _is_schedule_missing(spec, existing[name])
    ]
    removed_names = existing.keys() - desired.keys()
    for name in removed_names:  # first, because a server may limit the number of deployments
        client.delete_deployment(existing[name].id)
        with runtime.store.write_transaction() as db:
            pause_state.delete_state(db, name)
    for deployment in stale:
        with runtime.store.read_transaction() as db:
            # A new deployment starts from the stored flag; an existing one keeps Prefect's.
            paused = None if deployment.name in existing else pause_state.is_paused(db, deployment.name)
        try:
            _register_deployment(client, deployment, paused)
        except ObjectLimitReached as error:
            raise PulseError(
                f"this configuration needs {len(desired)} deployments, and the server rejected "
                f"{deployment.name}: {format_api_error(error.http_exc)}"
            ) from error
    return read_deployments(client) if stale or removed_names else existing


def restore_schedules(
    client: SyncPrefectClient, desired: Mapping[str, DeploymentSpec], existing: RegisteredDeployments
) -> None:
    """Restore deleted schedules. Other versions are skipped, because `desired` may predate a deploy."""
    for name in desired.keys() & existing.keys():
        spec, deployment = desired[name], existing[name]
        if _is_schedule_missing(spec, deployment) and deployment.version == _compute_version(spec):
            _register_deployment(client, spec, paused=None)


def register_block_types() -> None:
    """Register the types only. Saving the configured Blocks would copy their secrets to Prefect."""
    for block_class in list_block_classes():
        block_class.register_type_and_schema()


def _reset_outdated_runs(
    client: SyncPrefectClient, runtime: Runtime, existing: RegisteredDeployments
) -> None:
    """Delete the upcoming runs after the clock was set back: Prefect schedules none while they exist."""
    with runtime.store.read_transaction() as db:
        if not SCHEDULES_OUTDATED.get(db):
            return
    for deployment in existing.values():
        client.update_deployment(deployment.id, DeploymentUpdate())  # any update deletes them
    with runtime.store.write_transaction() as db:
        SCHEDULES_OUTDATED.delete(db)


def _register_deployment(client: SyncPrefectClient, deployment: DeploymentSpec, paused: bool | None) -> None:
    flow = deployment.load_flow()
    client.create_deployment(
        flow_id=client.create_flow(flow),
        name=deployment.name,
        version=_compute_version(deployment),
        description=f"{deployment.description}\n\nWhen it is paused: {deployment.when_paused}",
        entrypoint=deployment.entrypoint,
        pull_steps=[],
        work_pool_name=deployment.pool,
        work_queue_name=deployment.queue,
        parameters=deployment.parameters,
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi() | {"additionalProperties": False},
        enforce_parameter_schema=True,
        schedules=[_build_schedule(rule, number) for number, rule in enumerate(deployment.schedules, 1)],
        tags=[TAG],
        paused=paused,
    )


def _is_schedule_missing(spec: DeploymentSpec, deployment: DeploymentResponse) -> bool:
    """Compare only the counts, so that a schedule that was edited in the UI is kept."""
    return len(deployment.schedules) < len(spec.schedules)


def _compute_version(deployment: DeploymentSpec) -> str:
    serialized = deployment.model_dump_json() + deployment.load_flow().parameters.model_dump_json()
    return hashlib.sha256(serialized.encode()).hexdigest()[:12]


def _build_schedule(schedule: Schedule, number: int) -> DeploymentScheduleCreate:
    if isinstance(when := schedule.when, timedelta):
        rule = IntervalSchedule(interval=when, anchor_date=schedule.origin, timezone=schedule.timezone)
    else:
        rule = CronSchedule(cron=when, timezone=schedule.timezone)
    return DeploymentScheduleCreate(schedule=rule, slug=f"configured-{number}")

"""Deploys a configuration to a work pool, and withdraws it."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound, ObjectUnsupported
from pydantic import ValidationError
lazy from prefect.workers.process import ProcessWorker

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.times import get_utc_now
from ...models.config.settings import read_config_bytes
from ...models.deployment_names import PULSE
from ...models.pool import SHARED_QUEUE, get_host_deployment_name
from ...store import deployed_config, events, pause_state
from ...store.database import named_leases
from ...tasks.changes.pulse_config import record_config_edit
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.orchestration.client import format_api_error, open_client
from ...tasks.orchestration.environment import Endpoint
from ...tasks.runtime.context import Runtime
from ...utils.pid_lock import get_running_pid
from .. import registration
from ..catalogue import DeploymentSpec
from ..pause_state import apply_enabled_settings, sync_pause_states
from ..references import ReferenceRepairer, relink_automations
from . import failover_runs, placement, secrets
from .bootstrap import use_endpoint_with_retries
from .config_bundle import build_config_bundle


def deploy_to_pool(runtime: Runtime, pool: str) -> dict[str, DeploymentSpec]:
    """Deploy the configuration. Active monitor runs apply it within seconds. It is safe to retry."""
    resolved, hosts = runtime.resolved, runtime.config.effective_hosts
    _validate_deployable(runtime, pool)
    deployed, secret_values = build_config_bundle(resolved, pool)
    ResolvedConfig(runtime.home, deployed.build_config(secret_values)).validate_all()
    desired = placement.build_pool_deployments(resolved, pool)
    with _open_prefect_client(runtime) as client:
        _ensure_pool(client, pool, list(hosts))
        registration.register_block_types()
        secrets.save_secrets(secret_values)
        with runtime.store.write_transaction() as db:
            previous = deployed_config.get_deployed_config(db)
            deployed_config.save_deployed_config(db, deployed)
            for host in hosts.keys() - (previous.build_config().effective_hosts if previous else ()):
                named_leases.initialize_lease(db, named_leases.get_host_lease_name(host))
            text = f"The configuration was deployed to the work pool {pool}."
            events.add_event(db, "config.deployed", "config", text, get_utc_now(), hosts=list(hosts))
        record_config_edit(runtime, read_config_bytes(runtime.home.config))
        apply_enabled_settings(runtime)
        registered = registration.reconcile_deployments(client, runtime, desired)
        sync_pause_states(client, runtime.store, registered)
        ReferenceRepairer(client, runtime.store).repair_if_due(registered)
        failover_runs.start_missing_host_runs(client, runtime, registered)
        failover_runs.postpone_run(client, registered[PULSE].id, failover_runs.LIVENESS_RUN)
    return desired


def withdraw_from_pool(runtime: Runtime) -> bool:
    """Stop the monitor runs, and delete the deployments and secrets. Return False if none are deployed."""
    with runtime.store.read_transaction() as db:
        if not (deployed := deployed_config.get_deployed_config(db)):
            return False
    with _open_prefect_client(runtime) as client:
        registered = registration.read_deployments(client)
        relink_automations(client, runtime.store, registered)  # records the IDs for the next registration
        for deployment in registered.values():
            client.delete_deployment(deployment.id)
        secrets.delete_secrets(client)
    with runtime.store.write_transaction() as db:
        deployed_config.delete_deployed_config(db)
        for host in deployed.build_config().effective_hosts:
            pause_state.delete_state(db, get_host_deployment_name(host))
        text = f"Pulse was withdrawn from the work pool {deployed.pool}."
        events.add_event(db, "config.withdrawn", PULSE, text, get_utc_now())
    return True


def step(pool: str) -> dict[str, Any]:
    """Run the build step of `prefect.yaml`: deploy everything, and return the fields of its one entry."""
    runtime = Runtime(Home.from_environment())
    deployment = deploy_to_pool(runtime, pool)[PULSE]
    with _open_prefect_client(runtime) as client:
        registered = registration.read_deployments(client)[PULSE]
    (schedule,) = deployment.schedules
    return {
        "version": registered.version,
        "description": registered.description,
        "cron": schedule.when,
        "timezone": schedule.timezone,
    }


def _validate_deployable(runtime: Runtime, pool: str) -> None:
    home = runtime.home
    if not home.config.exists():
        raise PulseError(f"there is no {home.config} to deploy")
    if runtime.store.dialect.name == "sqlite":
        raise PulseError(
            "workers can't share SQLite: it is a file on this machine, and its locks do not hold over a "
            "network, so alerts would be lost or repeated. Move to PostgreSQL with `pulse db copy URL` and "
            "set PULSE_DATABASE_URL, or stay on one machine with `pulse up`."
        )
    if pid := get_running_pid(home):
        raise PulseError(f"stop `pulse up` (process {pid}) first, or each check would run twice")
    with runtime.store.read_transaction() as db:
        previous = deployed_config.get_deployed_config(db)
    if previous and previous.pool != pool:
        raise PulseError(f"Pulse is deployed to {previous.pool}; to move it, first `pulse deploy --withdraw`")
    runtime.resolved.validate_all()
    placement.validate_placement(runtime.resolved)


@contextmanager
def _open_prefect_client(runtime: Runtime) -> Generator[SyncPrefectClient]:
    endpoint = Endpoint.from_environment(runtime.home, runtime.config)
    if endpoint.is_local:
        raise PulseError("set PREFECT_API_URL to the Prefect server that the workers use")
    try:
        with use_endpoint_with_retries(endpoint), open_client() as client:
            yield client
    except ObjectUnsupported as error:
        raise PulseError(f"Prefect rejected the work pool: {format_api_error(error.http_exc)}") from error
    except httpx.HTTPError as error:
        raise PulseError(f"Prefect at {endpoint.ui_url} is unavailable: {format_api_error(error)}") from error


def _ensure_pool(client: SyncPrefectClient, name: str, hosts: list[str]) -> None:
    try:
        desired = WorkPoolCreate(
            name=name, type="process", base_job_template=ProcessWorker.get_default_base_job_template()
        )
    except ValidationError as error:
        raise PulseError(f"invalid work pool name {name!r}: {error.errors()[0]['msg']}") from None
    try:
        pool_type = client.read_work_pool(name).type
    except ObjectNotFound:
        pool_type = client.create_work_pool(desired).type
    if pool_type != desired.type:
        raise PulseError(
            f"the work pool {name} has type {pool_type}; checks need a process pool on their host"
        )
    for queue in (SHARED_QUEUE, *hosts):
        with suppress(ObjectAlreadyExists):
            client.create_work_queue(queue, work_pool_name=name)

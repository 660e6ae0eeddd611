"""Keeps each deployment's paused flag synchronized between Prefect and the database."""

from dataclasses import dataclass
from datetime import datetime, timedelta

lazy from prefect.client.orchestration import SyncPrefectClient
lazy from prefect.client.schemas.responses import DeploymentResponse

from ..models.common.times import format_timestamp, get_utc_now
from ..store import Db, Store, pause_state
from ..tasks.orchestration.environment import Endpoint
from ..tasks.runtime.context import Runtime
from .catalogue import DeploymentSpec, build_deployments, find_deployment
lazy from ..tasks.orchestration.client import format_api_error, open_client, use_endpoint
lazy from . import registration
lazy from .registration import RegisteredDeployments


@dataclass(frozen=True)
class PauseResult:
    deployment: str
    changed: bool
    until: datetime | None
    message: str


def set_deployment_paused(
    runtime: Runtime, name: str, *, paused: bool, by: str, duration: timedelta | None = None
) -> PauseResult:
    """Pause or resume a deployment with no network call. A pause with a `duration` ends by itself.

    `by` completes the event's text, as in "pulse was paused from the command line".
    """
    deployment = find_deployment(runtime.resolved, name)
    with runtime.store.write_transaction() as db:
        return _request_change(runtime, db, deployment, paused, by, duration)


def _request_change(
    runtime: Runtime, db: Db, deployment: DeploymentSpec, paused: bool, by: str, duration: timedelta | None
) -> PauseResult:
    now = get_utc_now()
    changed = pause_state.request_change(db, deployment.name, paused, by, now, duration)
    until = pause_state.get_resume_times(db).get(deployment.name)
    end = f" until {format_timestamp(until, now, runtime.config.timezone)}" if until else ""
    state = f"paused{end}. {deployment.when_paused}" if paused else "on."
    message = f"{deployment.name} is {'now' if changed else 'already'} {state}"
    return PauseResult(deployment.name, changed, until, message)


@dataclass(frozen=True)
class StoreDeploymentControl:
    """Pauses and resumes deployments for chat commands."""

    runtime: Runtime

    def list_names(self) -> list[str]:
        return list(build_deployments(self.runtime.resolved))

    def resolve_name(self, name: str) -> str:
        return find_deployment(self.runtime.resolved, name).name

    def set_paused(self, db: Db, name: str, *, paused: bool, by: str, duration: timedelta | None) -> str:
        deployment = find_deployment(self.runtime.resolved, name)
        return _request_change(self.runtime, db, deployment, paused, by, duration).message


def apply_enabled_settings(runtime: Runtime) -> None:
    """Pause or resume each deployment whose `enabled` setting has changed since the last call."""
    deployments = build_deployments(runtime.resolved).values()
    enabled_by_name = {spec.name: spec.enabled for spec in deployments if spec.enabled is not None}
    with runtime.store.write_transaction() as db:
        previous = pause_state.ENABLED_SETTINGS.get(db) or {}
        for name, enabled in enabled_by_name.items():
            if enabled != previous.get(name, True):
                pause_state.request_change(db, name, not enabled, "the configuration", get_utc_now())
        pause_state.ENABLED_SETTINGS.put(db, enabled_by_name)


def push_pause_states(runtime: Runtime, endpoint: Endpoint) -> str:
    """Synchronize now, when no running Pulse will. Return the error message, or ""."""
    try:
        with use_endpoint(endpoint), open_client() as client:
            sync_pause_states(client, runtime.store, registration.read_deployments(client))
    except Exception as error:
        return format_api_error(error)
    return ""


def sync_pause_states(client: SyncPrefectClient, store: Store, registered: RegisteredDeployments) -> None:
    """Send pending local changes to Prefect, and apply the changes that were made in Prefect.

    Prefect has a toggle for the deployment and one for each schedule. Changing any of them changes all.
    """
    pause_state.resume_expired(store, get_utc_now())
    with store.read_transaction() as db:
        pending, paused_names = pause_state.get_pending_changes(db), pause_state.list_paused(db)
        deactivated = pause_state.DEACTIVATED_SCHEDULES.get_all(db)
    for name, deployment in registered.items():
        was_paused, previous_ids = name in paused_names, deactivated.get(name, [])
        paused = pending.get(name, _infer_paused(deployment, was_paused, previous_ids))
        # Prefect first: if a request fails, the next call finds the same change and repeats it.
        _set_toggles(client, deployment, paused=paused)
        schedule_ids = sorted(str(schedule.id) for schedule in deployment.schedules) if paused else []
        if name in pending or paused != was_paused or schedule_ids != previous_ids:
            with store.write_transaction() as db:
                pause_state.DEACTIVATED_SCHEDULES.put(db, name, schedule_ids)
                if name in pending:
                    pause_state.confirm_change(db, name, paused)
                else:
                    pause_state.apply_remote_state(db, name, paused, get_utc_now())


def _infer_paused(deployment: DeploymentResponse, was_paused: bool, deactivated_ids: list[str]) -> bool:
    """Return the flag that the toggles request. A newly registered, active schedule resumes nothing."""
    if not was_paused:
        return deployment.paused or not all(schedule.active for schedule in deployment.schedules)
    return deployment.paused and not any(
        schedule.active and str(schedule.id) in deactivated_ids for schedule in deployment.schedules
    )


def _set_toggles(client: SyncPrefectClient, deployment: DeploymentResponse, *, paused: bool) -> None:
    if deployment.paused != paused:
        (client.pause_deployment if paused else client.resume_deployment)(deployment.id)
    for schedule in deployment.schedules:
        if schedule.active == paused:
            client.update_deployment_schedule(deployment.id, schedule.id, active=not paused)

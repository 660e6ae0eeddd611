"""Runs one flow now, for `pulse run`, with or without a running Pulse."""

import socket
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ParameterTypeError

from ...models.common.base import Model, PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import mask_secrets
from ...models.common.times import get_utc_now
from ...models.notifications.notification import Notification
from ...store.notifications import outbox
from ...tasks.orchestration.client import format_api_error, open_client, use_endpoint
from ...tasks.orchestration.environment import LOOPBACK, Endpoint
from ...tasks.orchestration.patches import flush_api_queues
from ...tasks.pool import is_deployed, is_served
from ...tasks.runtime.context import Runtime
from ...utils.pid_lock import PidLock
from ..catalogue import DeploymentSpec, build_deployments, find_deployment
from ..server.supervisor import ServerSupervisor
lazy from ...flows import RunContext
lazy from ...tasks.pipeline import drain_queues
lazy from .. import registration
lazy from ..pause_state import sync_pause_states
lazy from ..services.brain import process_request
lazy from ..services.fallback import run_without_prefect
lazy from .thread_runner import ThreadRunner

RUN_LOCK_FILE = "run.lock"
SERVER_START_TIMEOUT_S = 60
API_OUTAGE_TIMEOUT_S = 60


class FlowRunResult(Model):
    deployment: str
    state: str
    """The name of the Prefect state, such as `Completed` or `Failed`."""
    succeeded: bool
    message: str
    run_id: UUID | None = None
    """None if it ran without Prefect."""
    unsent: int = 0
    """The number of notifications still in the outbox."""


class PrefectSession(NamedTuple):
    runtime: Runtime
    client: SyncPrefectClient
    runner: ThreadRunner
    registered: registration.RegisteredDeployments

    def is_ready(self) -> bool:
        return True

    def run_flow(self, name: str, parameters: dict[str, Any], run_name: str, context: RunContext) -> None:
        deployment = find_deployment(self.runtime.resolved, name)
        _, job = self.runner.launch_run(deployment, self.registered[name].id, parameters, context, run_name)
        job.done.wait()


def run_once(
    runtime: Runtime,
    deployment: DeploymentSpec,
    parameters: dict[str, Any],
    delivery_timeout: timedelta,
    report_progress: Callable[[str], None],
) -> FlowRunResult:
    """Run the flow, then process the diagnosis requests and notifications that it queued."""
    parameters = deployment.parameters | parameters
    endpoint = Endpoint.from_environment(runtime.home, runtime.config)
    served, deployed = is_served(runtime), is_deployed(runtime)
    if deployed and endpoint.is_local:
        raise PulseError("Pulse is deployed to workers; set PREFECT_API_URL to their Prefect server")
    deadline = time.monotonic() + (SERVER_START_TIMEOUT_S if endpoint.is_local else 0)
    with ExitStack() as stack:
        server = None
        if endpoint.is_local and not served:  # first, so that it starts while this process imports the flows
            # Concurrent runs would select the same port, and the first to finish would stop the server.
            run_lock = PidLock(runtime.home.path / RUN_LOCK_FILE)
            stack.callback(run_lock.release_lock)
            if not run_lock.acquire_lock(timeout_s=0):
                with use_endpoint(endpoint):
                    _validate_parameters(deployment, parameters)  # a usage error must not wait
                report_progress("Waiting for another `pulse run` to finish…")
                run_lock.acquire_lock(timeout_s=deadline - time.monotonic())
            endpoint = Endpoint.from_local_port(runtime.home, _find_free_port(endpoint.port))
            server = ServerSupervisor(runtime.home, endpoint, is_ephemeral=True)
            server.start()
            stack.callback(server.stop)
        # Its log filters also keep Prefect from printing invalid parameters.
        stack.enter_context(use_endpoint(endpoint))
        validated_parameters = _validate_parameters(deployment, parameters)
        if server:
            report_progress("Starting Prefect for this run…")
        session = stack.enter_context(
            _open_session(runtime, endpoint, server, served, deadline, report_progress)
        )
        if session:
            run_result = _run_with_prefect(session, deployment, parameters, served=served)
        elif deployed:
            raise PulseError("Pulse is deployed to workers, and only Prefect can start a run there")
        else:
            result = run_without_prefect(deployment, validated_parameters, RunContext())
            run_result = FlowRunResult(
                deployment=deployment.name,
                state=result.state_name,
                succeeded=not result.is_failed,
                message=mask_secrets(result.message),
            )
        if served:
            unsent = _wait_for_delivery(runtime, delivery_timeout)
        else:
            unsent = drain_queues(runtime, delivery_timeout, partial(process_request, launcher=session))
    return run_result.model_copy(update={"unsent": len(unsent)})


def _validate_parameters(deployment: DeploymentSpec, parameters: dict[str, Any]) -> dict[str, Any]:
    flow = deployment.load_flow()
    known_names = list(flow.parameters.properties)
    for name in parameters:
        if name not in known_names:
            hint = format_suggestion(name, known_names) if known_names else "; it takes none"
            raise PulseError(f"{deployment.name} has no parameter {name!r}{hint}")
    for name in flow.parameters.required:
        if name not in parameters:
            raise PulseError(f"{deployment.name} needs --param {name}=VALUE")
    try:
        return flow.validate_parameters(parameters)
    except ParameterTypeError as error:
        raise PulseError(mask_secrets(str(error))) from error


@contextmanager
def _open_session(
    runtime: Runtime,
    endpoint: Endpoint,
    server: ServerSupervisor | None,
    served: bool,
    deadline: float,
    report_progress: Callable[[str], None],
) -> Generator[PrefectSession | None]:
    """Yield a session, or None if Prefect is unavailable until `deadline`. Call it inside `use_endpoint`."""
    with ExitStack() as stack:
        client = stack.enter_context(open_client())
        if server:
            for spec in build_deployments(runtime.resolved).values():
                spec.load_flow()  # registration needs these imports, which can overlap the server's start
            server.wait_until_started(deadline - time.monotonic())
        while True:
            try:
                registered = (
                    registration.read_deployments(client)
                    if served
                    else registration.reconcile_deployments(client, runtime)
                )
                if build_deployments(runtime.resolved).keys() - registered.keys():
                    raise PulseError("the deployments are not registered yet")
                if not served:
                    sync_pause_states(client, runtime.store, registered)
            except (httpx.HTTPError, PulseError) as error:
                if time.monotonic() < deadline and not (server and server.has_exited):
                    time.sleep(0.2)
                    continue
                report_progress(f"Prefect at {endpoint.ui_url} is unavailable: {format_api_error(error)}.")
                yield None
            else:
                stack.callback(flush_api_queues, 3)
                yield PrefectSession(runtime, client, ThreadRunner(runtime, endpoint, client), registered)
            return


def _find_free_port(preferred_port: int) -> int:
    """Return `preferred_port` if it is free, since saved Blocks are loaded from there, else any port."""
    try:
        server_socket = socket.create_server((LOOPBACK, preferred_port))
    except OSError:
        server_socket = socket.create_server((LOOPBACK, 0))
    with server_socket:
        return server_socket.getsockname()[1]


def _run_with_prefect(
    session: PrefectSession, deployment: DeploymentSpec, parameters: dict[str, Any], *, served: bool
) -> FlowRunResult:
    deployment_id = session.registered[deployment.name].id
    try:
        if served:
            # The serving process has the API keys, and any checks that a program has added.
            run_id = session.client.create_flow_run_from_deployment(deployment_id, parameters=parameters).id
        else:
            run_id, job = session.runner.launch_run(deployment, deployment_id, parameters, RunContext())
            job.done.wait()
    except httpx.HTTPError as error:
        message = f"Prefect did not accept the run: {format_api_error(error)}."
        return FlowRunResult(deployment=deployment.name, state="Failed", succeeded=False, message=message)
    result = partial(FlowRunResult, deployment=deployment.name, run_id=run_id)
    last_response_at, cause = time.monotonic(), ""
    while True:
        try:
            state: Any = session.client.read_flow_run(run_id).state
            last_response_at = time.monotonic()
            if state.is_final() or not served:
                message = mask_secrets(state.message or "")
                return result(state=state.name, succeeded=state.is_completed(), message=message)
        except httpx.HTTPError as error:
            cause = format_api_error(error)
        if served and not is_served(session.runtime):
            cause = "Pulse was stopped"
        elif served and time.monotonic() - last_response_at < API_OUTAGE_TIMEOUT_S:
            time.sleep(0.3)
            continue
        return result(state="Unknown", succeeded=False, message=f"The run's final state is unknown: {cause}.")


def _wait_for_delivery(runtime: Runtime, timeout: timedelta) -> list[Notification]:
    """Wait for the running Pulse to send the outbox. This process may lack the channels' tokens."""
    deadline = get_utc_now() + timeout
    while True:
        with runtime.store.read_transaction() as db:
            unsent = outbox.list_pending(db)
        if get_utc_now() >= deadline or all(notification.not_before > deadline for notification in unsent):
            return unsent
        time.sleep(0.2)

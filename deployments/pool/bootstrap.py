"""Loads the configuration for a flow run on a worker."""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import wraps
from typing import NamedTuple
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from ...flows._flow import PulseFlow
from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.run_result import RunResult
from ...models.config.settings import Config
from ...models.pool import HOST_VARIABLE, SHARED_QUEUE
from ...store import deployed_config
from ...tasks.config.extensions import Extensions
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.orchestration.client import get_run_client, use_endpoint
from ...tasks.orchestration.environment import Endpoint
from ...tasks.pool import build_liveness_checks
from ...tasks.runtime.context import Runtime
from . import secrets


class WorkerRunContext(NamedTuple):
    """The current flow run, which a worker has started."""

    run: FlowRun
    deployment_id: UUID
    client: SyncPrefectClient

    @classmethod
    def get_current(cls) -> WorkerRunContext:
        context, client = FlowRunContext.get(), get_run_client()
        if not (context and context.flow_run and context.flow_run.deployment_id and client):
            raise PulseError("this flow only runs on a worker")
        return cls(context.flow_run, context.flow_run.deployment_id, client)


def locate_endpoint() -> Endpoint:
    return Endpoint.from_environment(Home.from_environment(), Config())


@contextmanager
def use_endpoint_with_retries(endpoint: Endpoint) -> Generator[None]:
    """Like `use_endpoint`, for one-time requests. Prefect responds 503 to concurrent writes."""
    with use_endpoint(endpoint), temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 4}):
        yield


def worker_flow[**P](name: str) -> Callable[[Callable[P, RunResult]], PulseFlow[P, RunResult]]:
    """Like `pulse_flow`, for a flow that a worker loads. Its logs are masked, as under `pulse up`."""

    def decorator(function: Callable[P, RunResult]) -> PulseFlow[P, RunResult]:
        @wraps(function)
        def run_function(*args: P.args, **kwargs: P.kwargs) -> RunResult:
            with use_endpoint_with_retries(locate_endpoint()):
                return function(*args, **kwargs)

        return PulseFlow(run_function, name)

    return decorator


def load_worker_runtime(context: WorkerRunContext) -> Runtime:
    """Build the `Runtime` from the deployed configuration. A local pulse.toml is ignored."""
    host, queue = os.environ.get(HOST_VARIABLE, "").strip(), context.run.work_queue_name
    if host:
        _validate_queue(queue, host)
    if not os.environ.get("PULSE_DATABASE_URL"):
        raise PulseError("set PULSE_DATABASE_URL for this worker, to the database that Pulse was deployed to")
    runtime = Runtime(Home.from_environment(), Config())
    runtime.home.create_directory()
    runtime.host = host
    load_deployed_config(runtime, context.client)
    if not host and list(runtime.config.effective_hosts) == [queue]:
        runtime.host = queue  # a single host needs no variable
    _validate_queue(queue, runtime.host)
    return runtime.set_current()


def load_deployed_config(runtime: Runtime, client: SyncPrefectClient) -> None:
    """Activate the deployed configuration. If any part of it is invalid, `runtime` is unchanged."""
    with runtime.store.read_transaction() as db:
        if not (deployed := deployed_config.get_deployed_config(db)):
            raise PulseError("nothing is deployed to the database in PULSE_DATABASE_URL; run `pulse deploy`")
    config = deployed.build_config(secrets.load_secrets(client))
    resolved = ResolvedConfig(runtime.home, config, Extensions(checks=build_liveness_checks(config)))
    resolved.validate_all()
    runtime.deployed_config, runtime.resolved = deployed, resolved


def _validate_queue(queue: str | None, host: str | None) -> None:
    if queue not in (SHARED_QUEUE, host):
        raise PulseError(
            f"work queue {queue!r} does not match {HOST_VARIABLE}={host!r}. Start each worker with "
            f"{HOST_VARIABLE}=NAME and `--work-queue NAME --work-queue {SHARED_QUEUE}`."
        )

"""The flows as workers load them: `entrypoints.digest` wraps the flow of `flows/digest.py`."""

import time
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from inspect import unwrap
from typing import Any

from prefect import Flow

from ... import flows
from ...flows._flow import ALREADY_RUN
from ...models.common.run_result import RunResult
from ...models.common.times import get_utc_now
from ...store import pause_state
from ...tasks.runtime.context import Runtime
from ..catalogue import find_deployment
from ..services.fallback import claim_prefect_run
from . import failover_runs
from .bootstrap import WorkerRunContext, load_worker_runtime, worker_flow
from .lease_renewer import LeaseRenewer


def __getattr__(name: str) -> Flow[..., Any]:
    module = f"{flows.__name__}.{name}"
    if name.startswith("_") or not find_spec(module):
        raise AttributeError(name)
    flow: Any = next(value for value in vars(import_module(module)).values() if isinstance(value, Flow))  # pyright: ignore
    function = unwrap(flow.fn)

    @worker_flow(flow.name)
    @wraps(function)
    def run_on_worker(*arguments: Any, **parameters: Any) -> RunResult:
        context = WorkerRunContext.get_current()
        runtime = load_worker_runtime(context)
        deployment = find_deployment(
            runtime.resolved, context.client.read_deployment(context.deployment_id).name
        )
        if context.run.auto_scheduled and (reason := _get_skip_reason(context, runtime, deployment.name)):
            return RunResult("Skipped", f"Not run: {reason}.")
        if not claim_prefect_run(runtime, deployment.name, context.run):
            return ALREADY_RUN
        flows.current_run_context.set(flows.RunContext(scheduled=context.run.auto_scheduled))
        with ExitStack() as stack:
            if deployment.concurrency_limit == 1:
                lease = LeaseRenewer(runtime.store, f"run/{deployment.name}", str(context.run.id))
                while not lease.try_acquire():
                    time.sleep(2)
                lease.start()
                stack.callback(lease.stop)
            return function(*arguments, **parameters)

    return run_on_worker


def _get_skip_reason(context: WorkerRunContext, runtime: Runtime, deployment: str) -> str:
    with runtime.store.read_transaction() as db:
        if pause_state.is_paused(db, deployment):
            return f"{deployment} is paused"
    # After an outage, a worker starts every missed run.
    later = {"after_": context.run.expected_start_time, "before_": get_utc_now()}
    runs = failover_runs.list_flow_runs(context.client, [context.deployment_id], expected_start_time=later)
    is_outdated = any(run.auto_scheduled and run.id != context.run.id for run in runs)
    return "only the latest of the late runs is caught up" if is_outdated else ""

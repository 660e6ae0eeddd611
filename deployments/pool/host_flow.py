"""The monitor run of one host in a work pool. It lasts as long as its process."""

import time
from contextlib import ExitStack, suppress
from uuid import UUID

import httpx
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from ...flows._artifacts import get_run_dashboard
from ...flows.pulse import POLL_INTERVAL_S, report_until_stopped
from ...models.common.run_result import RunResult
from ...models.common.times import get_utc_now
from ...store import StoreError
from ...store.database import named_leases
from ...tasks.runtime.context import Runtime
from ...utils.malloc import configure_allocator
from . import failover_runs
from .bootstrap import WorkerRunContext, load_worker_runtime, worker_flow
from .host_services import HostServices
from .lease_renewer import LeaseRenewer


@worker_flow("shift")
def monitor_host() -> RunResult:
    """Run this host's checks, file watchers and diagnoses, and send notifications."""
    configure_allocator()
    context = WorkerRunContext.get_current()
    with suppress(httpx.HTTPError):
        # First, so that a failure below is followed by another attempt.
        failover_runs.postpone_run(context.client, context.deployment_id, failover_runs.FAILOVER_RUN)
    runtime = load_worker_runtime(context)
    if not (host_lease := _acquire_host_lease(context, runtime)):
        return RunResult("Skipped", f"Another monitor run is active on {runtime.host}.")
    with ExitStack() as stack:
        host_lease.start()
        stack.callback(host_lease.stop)
        services = HostServices(runtime, host_lease, context, stack)
        services.start(stack)
        with suppress(httpx.HTTPError):
            name = f"{runtime.host} since {get_utc_now().astimezone(runtime.config.timezone):%Y-%m-%d %H:%M}"
            context.client.update_flow_run(context.run.id, name=name)
        dashboard = get_run_dashboard()
        while not services.stop_reason:
            if services.is_leader and dashboard:
                with suppress(StoreError):
                    report_until_stopped(runtime, dashboard, services.changed)
            services.changed.wait(POLL_INTERVAL_S)
            services.changed.clear()
    return RunResult("Completed", services.stop_reason)


def _acquire_host_lease(context: WorkerRunContext, runtime: Runtime) -> LeaseRenewer | None:
    """Wait for a dead run's lease to expire, and acquire it. Return None if its holder renews it."""
    name = named_leases.get_host_lease_name(runtime.host or "")
    host_lease, previous = LeaseRenewer(runtime.store, name, str(context.run.id)), None
    while True:
        with runtime.store.read_transaction() as db:
            lease = named_leases.get_lease(db, name)
        if host_lease.try_acquire():
            break
        if lease and previous and lease.age < previous.age:
            return None
        previous = lease
        time.sleep(1)
    if lease and lease.holder:
        # If the previous run's worker died too, Prefect would show that run as running forever.
        with suppress(httpx.HTTPError, ObjectNotFound):
            context.client.set_flow_run_state(UUID(lease.holder), Crashed(message="Its lease expired."))
    return host_lease

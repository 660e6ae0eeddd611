"""The services of a host's monitor run, and those that it adds while it is the leader."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import httpx
from prefect.exceptions import ObjectNotFound

from ...flows import RunContext
from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...models.deployment_names import PULSE
from ...store import StoreError, alerts, deployed_config, events, pause_state
from ...store.database import named_leases
from ...tasks.monitor.service import CheckService
from ...tasks.orchestration.client import format_api_error, open_client, use_endpoint
from ...tasks.pool import build_liveness_checks
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import BackgroundService, PeriodicWorker
from .. import registration
from ..catalogue import find_deployment
from ..incident_publisher import IncidentPublisher
from ..runner.run_once import run_once
from ..runner.thread_runner import ThreadRunner, is_run_active
from ..services import wiring
from . import failover_runs
from .bootstrap import WorkerRunContext, load_deployed_config, locate_endpoint
from .leader_tasks import LeaderTasks
from .lease_renewer import LeaseRenewer
from .remote_requests import RemoteRequestHandler

log = logging.getLogger(__name__)

RETRY_DELAY_S = 5


class ConditionalServiceGroup:
    """Services that run while a condition is truthy, and restart when its value changes."""

    def __init__(self, factory: Callable[[], Sequence[BackgroundService]]) -> None:
        self._factory = factory
        self._condition: object = None
        self._exit_stack = ExitStack()

    def set_condition(self, condition: object) -> None:
        if (condition or None) != self._condition:
            self.stop()
            with ExitStack() as stack:
                wiring.start_services(stack, self._factory() if condition else ())
                self._condition, self._exit_stack = condition or None, stack.pop_all()

    def stop(self) -> None:
        self._condition = None
        self._exit_stack.close()


class HostServices:
    """Runs with or without Prefect. `host_lease` is already acquired. Closing `stack` stops the services."""

    def __init__(
        self, runtime: Runtime, host_lease: LeaseRenewer, context: WorkerRunContext, stack: ExitStack
    ) -> None:
        self.stop_reason = ""
        self.changed = threading.Event()
        """Set when `stop_reason` is set, or when this host stops being the leader."""
        self.is_leader = False
        self._runtime, self._host_lease, self._deployment_id = runtime, host_lease, context.deployment_id
        self._run_id = context.run.id
        self._host, self._endpoint = runtime.host or "", locate_endpoint()
        self._client = stack.enter_context(open_client())
        self._runner = ThreadRunner(runtime, self._endpoint, self._client)
        self._leader_lease = LeaseRenewer(runtime.store, named_leases.LEADER_LEASE, str(context.run.id))
        self._is_paused, self._is_prefect_ready = False, True
        self._leader_group = ConditionalServiceGroup(self._build_leader_services)
        self._liveness_group = ConditionalServiceGroup(self._build_liveness_services)
        self._main_host_group = ConditionalServiceGroup(
            lambda: wiring.build_main_host_services(runtime, self)
        )

    def start(self, stack: ExitStack) -> None:
        runtime, store, stopping = self._runtime, self._runtime.store, threading.Event()
        stack.callback(self._runner.stop, 3)
        wiring.start_services(stack, [self._leader_lease, *wiring.build_host_services(runtime, self)])
        for group in (self._leader_group, self._liveness_group, self._main_host_group):
            stack.callback(group.stop)
        workers = [
            PeriodicWorker("deployed-config", self._poll_deployed_config, store),
            PeriodicWorker("leases", self._apply_lease_state, store),
            PeriodicWorker("failover", self._with_prefect(self._postpone_failover_run), store),
            PeriodicWorker(
                "requests", RemoteRequestHandler(runtime, self._host, stopping).run_iteration, store
            ),
        ]
        wiring.start_services(stack, workers)
        stack.callback(stopping.set)

    def is_ready(self) -> bool:
        return self._is_prefect_ready

    def run_flow(self, name: str, parameters: dict[str, Any], run_name: str, context: RunContext) -> None:
        """Run the flow in a thread, so that an alert does not wait for a worker to start a process."""
        with use_endpoint(self._endpoint):
            deployment_id = registration.read_deployments(self._client)[name].id
        deployment = find_deployment(self._runtime.resolved, name)
        self._runner.launch_run(deployment, deployment_id, parameters, context, run_name)[1].done.wait()

    def _apply_lease_state(self) -> float:
        """Start and stop the groups. It makes no query, so chat stops even if the database is unreachable."""
        if self._host_lease.is_held_by_other:
            self._request_stop("Another monitor run has taken over.")
        was_leader, self.is_leader = self.is_leader, self._leader_lease.is_held
        if was_leader and not self.is_leader:
            self.changed.set()
        self._leader_group.set_condition(self.is_leader)
        self._liveness_group.set_condition(
            self.is_leader and not self._is_paused and self._runtime.config.effective_hosts
        )
        self._main_host_group.set_condition(self._runtime.has_vault)
        return 0.5

    def _poll_deployed_config(self) -> float:
        runtime = self._runtime
        with runtime.store.read_transaction() as db:
            version = deployed_config.get_config_version(db)
            self._is_paused = pause_state.is_paused(db, PULSE)
        if not version:
            self._request_stop("Pulse was withdrawn from the pool.")
        elif runtime.deployed_config and version != runtime.deployed_config.deployed_at.isoformat():
            return self._with_prefect(lambda: self._apply_deployed_config(version))()
        return 2

    def _apply_deployed_config(self, version: str) -> float:
        runtime, host = self._runtime, self._host
        try:
            load_deployed_config(runtime, self._client)
        except StoreError:
            raise
        except PulseError as error:
            text = f"{host} keeps its previous configuration, because the new one failed to load: {error}"
            with runtime.store.write_transaction() as db:
                alerts.add_internal_alert(db, f"edition/{host}/{version}", text, get_utc_now())
            return 30
        if host not in runtime.config.effective_hosts:
            self._request_stop(f"The host {host} was removed from the configuration.")
        else:
            text = f"The deployed configuration is active on {host}."
            with runtime.store.write_transaction() as db:
                events.add_event(db, "config.applied", "config", text, get_utc_now())
        return 2

    def _request_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.changed.set()

    def _postpone_failover_run(self) -> float:
        if is_run_active(self._client, self._run_id):
            failover_runs.postpone_run(self._client, self._deployment_id, failover_runs.FAILOVER_RUN)
        else:
            failover_runs.postpone_run(self._client, self._deployment_id, failover_runs.REPLACEMENT_RUN)
            self._request_stop("The monitor run was deleted or ended in Prefect.")
        return failover_runs.POSTPONE_INTERVAL_S

    def _build_leader_services(self) -> list[BackgroundService]:
        runtime = self._runtime
        run_leader_tasks = self._with_prefect(LeaderTasks(runtime, self._client).run_iteration)
        leader_worker = PeriodicWorker("leader", run_leader_tasks, runtime.store, [pause_state.TOPIC])
        publish_incidents = self._with_prefect(IncidentPublisher(runtime, self._client).run_iteration)
        incident_worker = PeriodicWorker("prefect-incidents", publish_incidents, runtime.store)
        services = wiring.build_leader_services(runtime, self, self._run_on_worker)
        return [*services, leader_worker, incident_worker]

    def _run_on_worker(self, name: str) -> None:
        """Run a deployment through its work queue, because it may need another host's vault."""
        deployment = find_deployment(self._runtime.resolved, name)
        result = run_once(self._runtime, deployment, {}, timedelta(), log.debug)
        if not result.succeeded:
            raise PulseError(result.message or result.state)

    def _build_liveness_services(self) -> list[BackgroundService]:
        service = CheckService(self._runtime, lambda runtime: build_liveness_checks(runtime.config))
        service.apply_config()
        return [service]

    def _with_prefect(self, iteration: Callable[[], float]) -> Callable[[], float]:
        def run_iteration() -> float:
            try:
                with use_endpoint(self._endpoint):
                    delay_s = iteration()
            except (httpx.HTTPError, ObjectNotFound) as error:
                log.debug("The monitor run continues without Prefect: %s", format_api_error(error))
                self._is_prefect_ready = False
                return RETRY_DELAY_S
            self._is_prefect_ready = True
            return delay_s

        return run_iteration

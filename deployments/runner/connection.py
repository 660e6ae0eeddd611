"""The connection to one Prefect API. It serves the deployments whenever the API is available."""

import logging
import threading
from contextlib import ExitStack
from datetime import datetime
from typing import Any

import httpx

from ...flows import RunContext
from ...models.common.times import MINUTE, format_duration, get_utc_now
from ...models.deployment_names import PULSE
from ...store import StoreError, alerts, events, pause_state
from ...tasks.orchestration.client import format_api_error, open_client, use_endpoint
from ...tasks.orchestration.environment import Endpoint
from ...tasks.orchestration.patches import flush_api_queues
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from ...tasks.runtime.storage import describe_prefect_corruption
from .. import incident_publisher, registration
from ..catalogue import find_deployment
from ..pause_state import sync_pause_states
from ..references import ReferenceRepairer
from ..server.supervisor import ServerSupervisor
from .thread_runner import ThreadRunner

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 7
"""The local server also triggers a poll when a run is created or a deployment is paused or resumed."""
RETRY_DELAY_S = 1
MAX_BUSY_RESPONSES = 3
OUTAGE_ALERT_DELAY = 15 * MINUTE
EVENT_SUBJECT = "prefect"


class PrefectConnection:
    def __init__(self, runtime: Runtime, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.ready = threading.Event()
        """Set while the API is available and has the deployments."""
        self._runtime, self._exit_stack = runtime, ExitStack()
        poller = PeriodicWorker("prefect", self._poll_api, runtime.store, [pause_state.TOPIC], throttle=1)
        self._server = (
            ServerSupervisor(runtime.home, endpoint, poller.trigger_now) if endpoint.is_local else None
        )
        with use_endpoint(endpoint):
            self._client = self._exit_stack.enter_context(open_client())
        self._runner = ThreadRunner(runtime, endpoint, self._client)
        self._references = ReferenceRepairer(self._client, runtime.store)
        self._registered: registration.RegisteredDeployments = {}
        self._disconnected_at: datetime | None = None
        self._has_block_types = False
        self._busy_response_count = 0
        self._is_database_checked = False
        self._stopping = False
        self._incident_publisher = incident_publisher.IncidentPublisher(runtime, self._client)
        self._workers = [poller, PeriodicWorker("prefect-incidents", self._publish_incidents, runtime.store)]
        if self._server:
            self._workers.append(PeriodicWorker("server", self._supervise_server, runtime.store))

    def require_port(self) -> None:
        if self._server:
            self._server.require_port()

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def run_flow(self, name: str, parameters: dict[str, Any], run_name: str, context: RunContext) -> None:
        deployment = find_deployment(self._runtime.resolved, name)
        _, job = self._runner.launch_run(deployment, self._registered[name].id, parameters, context, run_name)
        job.done.wait()

    def stop(self) -> None:
        self._stopping = True
        for worker in self._workers:
            worker.stop(timeout_s=2.5)
        timeout_s = 3 if self.ready.is_set() else 0
        self.ready.clear()
        self._runner.stop(timeout_s)
        flush_api_queues(timeout_s / 2)
        if self._server:
            self._server.stop()
        self._exit_stack.close()

    def _poll_api(self) -> float:
        try:
            with use_endpoint(self.endpoint):
                self._serve_deployments()
        except StoreError:
            raise
        except Exception as error:
            # On SQLite, Prefect responds 503 to concurrent writes. That is an outage only if it persists.
            is_busy = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 503
            self._busy_response_count += is_busy
            if is_busy and self._busy_response_count <= MAX_BUSY_RESPONSES:
                return RETRY_DELAY_S
            return self._handle_failure(error)
        self._busy_response_count = 0
        if not self.ready.is_set() and not self._stopping:
            down_at = self._disconnected_at
            downtime = f", after {format_duration(get_utc_now() - down_at)}" if down_at else ""
            self._record_event("up", f"Prefect is ready at {self.endpoint.ui_url}{downtime}.")
            self._disconnected_at, self._is_database_checked = None, False
            self.ready.set()
        return RETRY_DELAY_S if self._runner.has_backlog else POLL_INTERVAL_S

    def _serve_deployments(self) -> None:
        self._registered = registration.reconcile_deployments(self._client, self._runtime)
        sync_pause_states(self._client, self._runtime.store, self._registered)
        if not self._has_block_types:
            registration.register_block_types()
            self._has_block_types = True
        self._references.repair_if_due(self._registered)
        if not self._stopping:
            self._runner.poll_runs(self._registered)
            self._ensure_monitor_run()

    def _publish_incidents(self) -> float:
        if not self.ready.is_set():
            return RETRY_DELAY_S
        try:
            with use_endpoint(self.endpoint):
                return self._incident_publisher.run_iteration()
        except httpx.HTTPError as error:  # `_poll_api` reports an outage
            log.debug("The incidents were not published to Prefect: %s", format_api_error(error))
            return incident_publisher.POLL_INTERVAL_S

    def _ensure_monitor_run(self) -> None:
        """Start a monitor run if none is active. The schedule replaces it on the hour."""
        with self._runtime.store.read_transaction() as db:
            paused = pause_state.is_paused(db, PULSE)
        if not paused and not self._runner.monitor_jobs:
            deployment, context = (
                find_deployment(self._runtime.resolved, PULSE),
                RunContext(is_monitor_run=True),
            )
            self._runner.launch_run(deployment, self._registered[PULSE].id, {}, context)

    def _handle_failure(self, error: Exception) -> float:
        """Record a failed poll, and return the delay before the next one."""
        now, was_ready, cause = get_utc_now(), self.ready.is_set(), format_api_error(error)
        self.ready.clear()
        self._has_block_types = False  # the next server may have a new database
        if self._stopping:
            return POLL_INTERVAL_S
        # A local server that has never responded is still starting. Its supervisor reports any failure.
        is_starting = self._server and not was_ready and isinstance(error, httpx.HTTPError)
        subject = f"Prefect at {self.endpoint.ui_url}"
        if self._disconnected_at is None and not is_starting:
            self._disconnected_at = now
            self._record_event("down", f"{subject} is unavailable: {cause}. Checks and alerts continue.")
        if self._disconnected_at:
            self._disconnected_at = min(self._disconnected_at, now)  # the clock may have been set back
            self._alert_if_database_corrupt()
        down_at = self._disconnected_at or now
        if now - down_at >= OUTAGE_ALERT_DELAY:
            summary = (
                f"{subject} has been unavailable for {format_duration(OUTAGE_ALERT_DELAY)}: {cause}. "
                "Checks, alerts and scheduled flows continue without it."
            )
            with self._runtime.store.write_transaction() as db:
                alerts.add_internal_alert(db, f"prefect/{down_at.isoformat()}", summary, now)
        return RETRY_DELAY_S if now - down_at < MINUTE else POLL_INTERVAL_S

    def _alert_if_database_corrupt(self) -> None:
        """Check the local server's database once for each outage. A restart cannot repair it."""
        if self._server and not self._is_database_checked:
            if summary := describe_prefect_corruption(self._runtime.home):
                now = get_utc_now()
                with self._runtime.store.write_transaction() as db:
                    alerts.add_internal_alert(db, f"prefect/corrupt/{now:%F}", summary, now)
            self._is_database_checked = True

    def _supervise_server(self) -> float:
        server = None if self._stopping else self._server
        if server and (exit_description := server.supervise_process(self.ready.is_set())):
            self.ready.clear()
            self._disconnected_at = self._disconnected_at or get_utc_now()
            text = f"The Prefect server {exit_description}; restarting it. See {server.log_file}."
            self._record_event("restarted", text)
        return 1

    def _record_event(self, event_name: str, text: str) -> None:
        with self._runtime.store.write_transaction() as db:
            events.add_event(db, f"prefect.{event_name}", EVENT_SUBJECT, text, get_utc_now())

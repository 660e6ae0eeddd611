"""Everything that `pulse up` runs: the background services first, then Prefect."""

import logging
import threading
import time
from contextlib import ExitStack
from typing import Any

from ...flows import RunContext
from ...models.common.base import PulseError
from ...models.deployment_names import SCORING
from ...store import events
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.heartbeat.prompt import ensure_prompt
from ...tasks.orchestration.client import format_api_error
from ...tasks.orchestration.environment import Endpoint
from ...tasks.pool import describe_pool_status
from ...tasks.relevance import module_registry
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from ...utils.pid_lock import acquire_home_lock
from ..pause_state import apply_enabled_settings
from ..runner.connection import PrefectConnection
from ..services import wiring
from ..services.hub import HubSupervisor
from ..services.web import WebService

log = logging.getLogger(__name__)

SCORING_RUN_DELAY_S = 10


class PulseDaemon:
    """Thread-safe. Prefect outages are recorded as events of type `prefect`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._connection: PrefectConnection | None = None
        self._applied_config: ResolvedConfig | None = None
        self.web = WebService(runtime)
        self._exit_stack = ExitStack()
        self._connection_lock = threading.Lock()
        self._scoring_thread: threading.Thread | None = None

    @property
    def endpoint(self) -> Endpoint:
        return self._connection.endpoint if self._connection else self._get_configured_endpoint()

    def start(self) -> None:
        """Return once the checks run. Raise `PulseError` if the home or the port is in use."""
        runtime = self._runtime
        if status := describe_pool_status(runtime):
            raise PulseError(f"Pulse is {status}. To run it here instead, first `pulse deploy --withdraw`.")
        with ExitStack() as stack:
            stack.callback(acquire_home_lock(runtime.home).release_lock)
            runtime.set_current()
            connection = PrefectConnection(runtime, self._get_configured_endpoint())
            connection.require_port()
            self._connection = connection
            stack.callback(self._stop_connection)
            self._apply_config()
            services = [
                HubSupervisor(runtime),  # first, so that it stops last: notifications to peers need it
                *wiring.build_host_services(runtime, self),
                *wiring.build_main_host_services(runtime, self, self._ensure_scoring_run),
                *wiring.build_leader_services(runtime, self),
                self.web,
                PeriodicWorker("config", self._apply_config, runtime.store, [events.TOPIC]),
            ]
            wiring.start_services(stack, services)
            connection.start()
            self._exit_stack = stack.pop_all()

    def stop(self) -> None:
        """Stop all services and child processes. It is idempotent."""
        self._exit_stack.close()

    def is_ready(self) -> bool:
        return (connection := self._connection) is not None and connection.ready.is_set()

    def run_flow(self, name: str, parameters: dict[str, Any], run_name: str, context: RunContext) -> None:
        if connection := self._connection:
            connection.run_flow(name, parameters, run_name, context)

    def _get_configured_endpoint(self) -> Endpoint:
        return Endpoint.from_environment(self._runtime.home, self._runtime.config)

    def _ensure_scoring_run(self) -> None:
        """Start a flow run that displays the scoring process. Scoring never waits for it."""

        def run_scoring_flow() -> None:
            try:
                self.run_flow(SCORING, {"linger": True}, "signals and labels", RunContext())
            except Exception as error:
                log.debug("Scoring continues without a flow run: %s", format_api_error(error))
            time.sleep(SCORING_RUN_DELAY_S)

        is_running = self._scoring_thread and self._scoring_thread.is_alive()
        if not is_running and self.is_ready():
            self._scoring_thread = threading.Thread(
                target=run_scoring_flow, name="pulse-scoring-run", daemon=True
            )
            self._scoring_thread.start()

    def _apply_config(self) -> float:
        """Apply a reloaded configuration. The reload's event triggers this worker."""
        if (resolved := self._runtime.resolved) is not self._applied_config:
            apply_enabled_settings(self._runtime)
            module_registry.save_registered_modules(self._runtime)
            self._applied_config = resolved
            if resolved.config.heartbeat:
                ensure_prompt(resolved.home)
        self._apply_port_change()
        return 5

    def _apply_port_change(self) -> None:
        """Move the local server after an edit of `server.port`."""
        port = self._runtime.config.server.port
        with self._connection_lock:
            current = self._connection
            if not current or not current.endpoint.is_local or current.endpoint.port == port:
                return
            moved = PrefectConnection(self._runtime, Endpoint.from_local_port(self._runtime.home, port))
            try:
                moved.require_port()
            except PulseError as error:
                raise PulseError(f"Prefect stays at {current.endpoint.ui_url}: {error}") from error
            current.stop()
            moved.start()
            self._connection = moved

    def _stop_connection(self) -> None:
        with self._connection_lock:
            if self._connection:
                self._connection.stop()
            self._connection = None

"""Runs the local Prefect server as a child process, and restarts it when it exits or hangs."""

import errno
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
lazy import psutil

from ...blocks import OWN_SERVER_VARIABLE
from ...models.common.base import PulseError
from ...models.common.clock import CLOCK_TOLERANCE, ClockSample
from ...models.common.home import Home
from ...tasks.orchestration.environment import LOOPBACK, Endpoint, build_isolated_settings
from ...utils.child_process import ChildProcess
from ...utils.pid_lock import PidLock
from ...utils.process_supervisor import ProcessSupervisor
from . import main
from .shared_imports import take_preforked_process

START_TIMEOUT_S = 300
"""Longer than the first start's migrations take on a small, busy machine."""
UNRESPONSIVE_TIMEOUT_S = 30


class ServerSupervisor(ProcessSupervisor):
    """Calls `on_deployment_change` when a deployment gets a new run, or is paused or resumed.

    With `is_ephemeral`, the server has no UI and no scheduler, and starts and stops faster.
    """

    def __init__(
        self,
        home: Home,
        endpoint: Endpoint,
        on_deployment_change: Callable[[], None] = lambda: None,
        *,
        is_ephemeral: bool = False,
    ) -> None:
        super().__init__(self._spawn_server, stable_uptime_s=0)
        self.log_file = home.prefect / "server.log"
        self._home, self._endpoint, self._on_deployment_change = home, endpoint, on_deployment_change
        self._is_ephemeral = is_ephemeral
        self._clock_sample = ClockSample.read_clocks()

    def require_port(self) -> None:
        """Raise `PulseError` if the port is unavailable, unless this home's own server has it."""
        port = self._endpoint.port
        is_own_server = PidLock(self._home.prefect / main.LOCK_FILE).get_holder_pid() is not None
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise PulseError(f"failed to bind port {port}: {os.strerror(error.errno or 0)}") from error
            if not is_own_server:
                raise PulseError(
                    f"port {port} is in use{_describe_port_owner(port)}. Set another `port` under [server] "
                    f"in {self._home.config}, or set PREFECT_API_URL to use a running Prefect server."
                ) from error

    def supervise_process(self, is_known_healthy: bool) -> str:
        """Poll the process once, and start it if that is due. Return a description of its failure, or ""."""
        previous_sample, self._clock_sample = self._clock_sample, ClockSample.read_clocks()
        if self.is_start_due:
            self.start()
            return ""
        if self.process and self._clock_sample.get_step(previous_sample) < -CLOCK_TOLERANCE:
            self.record_failure()  # its scheduler would sleep until the time that the clock showed before
            return "was stopped because the clock was set back"
        timeout_s = UNRESPONSIVE_TIMEOUT_S if self.responded_at > self.started_at else START_TIMEOUT_S
        if failure := self.detect_failure(lambda: is_known_healthy or self.is_healthy(), timeout_s):
            self.record_failure()
        return failure

    def wait_until_started(self, timeout_s: float) -> None:
        """Return once the server responds or has exited, or after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not (self.has_exited or self.is_healthy()):
            time.sleep(0.05)

    @property
    def has_exited(self) -> bool:
        return self.process is None or self.process.exit_code is not None

    def is_healthy(self) -> bool:
        try:
            # Plain HTTP on loopback: loading certificates would cost more than the request.
            response = httpx.get(f"{self._endpoint.url}/health", timeout=2, trust_env=False, verify=False)
        except httpx.HTTPError:
            return False
        return response.is_success

    def _spawn_server(self) -> ChildProcess:
        self._home.create_directory()
        self._home.prefect.mkdir(mode=0o700, exist_ok=True)
        self._home.prefect.chmod(0o700)
        return ChildProcess(
            main.__name__,
            str(self._endpoint.port),
            *([main.EPHEMERAL_OPTION] if self._is_ephemeral else []),
            env=self._build_environment(),
            cwd=self._home.prefect,  # Prefect reads settings from files in the working directory
            log_file=self.log_file,
            on_line=self._on_output_line,
            preforked=take_preforked_process(),
        )

    def _on_output_line(self, line: str) -> bool:
        if is_change_line := line == main.DEPLOYMENT_CHANGED_LINE:
            self._on_deployment_change()
        return is_change_line

    def _build_environment(self) -> dict[str, str]:
        # The user's own Prefect settings may name a database that this server must never migrate.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        inherited[OWN_SERVER_VARIABLE] = "1"
        settings = {
            "API_URL": self._endpoint.url,
            "API_AUTH_STRING": self._endpoint.auth,
            "SERVER_API_AUTH_STRING": self._endpoint.auth,
            "SERVER_API_CORS_ALLOWED_ORIGINS": self._endpoint.ui_url,
            "SERVER_DATABASE_MIGRATE_ON_START": "false",  # `main` migrates in a process of its own
            "SERVER_UI_API_URL": "/api",  # so that the UI also works through a tunnel to another port
            "SERVER_UI_STATIC_DIRECTORY": str(self._home.prefect / "ui"),
            "SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
            "SERVER_SERVICES_DB_VACUUM_ENABLED": "events,orphans",
            # No alert depends on these loops, and at their default intervals they use 0.5% of a core.
            "SERVER_SERVICES_LATE_RUNS_LOOP_SECONDS": "60",
            "SERVER_SERVICES_PAUSE_EXPIRATIONS_LOOP_SECONDS": "60",
            "SERVER_SERVICES_CANCELLATION_CLEANUP_LOOP_SECONDS": "120",
            "SERVER_SERVICES_CLEANUP_RECONCILER_LOOP_SECONDS": "120",
            "SERVER_SERVICES_FOREMAN_LOOP_SECONDS": "60",
            "SERVER_SERVICES_REPOSSESSOR_LOOP_SECONDS": "60",
            "SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "20",
            "SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT30S",
            "LOGGING_COLORS": "false",
        }
        prefixed = {f"PREFECT_{name}": value for name, value in settings.items()}
        return inherited | build_isolated_settings(self._home) | prefixed


def _describe_port_owner(port: int) -> str:
    with suppress(psutil.Error):
        for entry in psutil.net_connections("tcp"):
            if entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr.port == port and entry.pid:
                return f" by {psutil.Process(entry.pid).name()} (process {entry.pid})"
    return ""

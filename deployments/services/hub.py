"""Runs the hub next to the monitor while a registry file exists. Without one, no hub code is imported."""

import os
from pathlib import Path

from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...store import alerts, events
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from ...utils.child_process import ChildProcess
from ...utils.pid_lock import get_hub_pid
from ...utils.process_supervisor import ProcessSupervisor
lazy from ...blocks.hub_client import HubClient, HubError, HubNotRunningError
lazy from ...tasks.hub.requests import process_requests
lazy from ...tasks.hub.signals import emit_signals

MAIN_MODULE = "prefect_pulse.deployments.services.hub_main"
POLL_INTERVAL_S = 2.0
HEALTH_CHECK_INTERVAL_S, HANG_TIMEOUT_S = 10, 60
STABLE_UPTIME_S = 60
ALERT_AFTER_FAILURES = 3


class HubSupervisor:
    """The hub runs in its own process, so that its load cannot delay checks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._loop = PeriodicWorker("hub", self._run_iteration, runtime.store)
        self._consumers: list[PeriodicWorker] = []
        self._supervisor = ProcessSupervisor(self._spawn_hub, stable_uptime_s=STABLE_UPTIME_S)
        self._client: HubClient | None = None
        """Built from the last valid registry."""
        self._registry_version: object = None
        self._external_pid: int | None = None

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        self._loop.stop()
        self._stop_hub()

    def _run_iteration(self) -> float:
        if not (registry := self._runtime.home.registry):
            # An editor may remove the file briefly, so it must be missing in two consecutive polls.
            if self._registry_version is None and self._client:
                self._stop_hub()
                self._record_event("stopped", "The hub was stopped, because the registry was removed.")
            self._registry_version = None
            return POLL_INTERVAL_S
        if (version := _get_file_version(registry)) != self._registry_version:
            self._reload_registry()
            self._registry_version = version
        if failure := self._supervisor.detect_failure(self._check_health, HANG_TIMEOUT_S):
            self._record_failure(failure)
        if self._client and self._supervisor.is_start_due:
            self._start_hub()
        return POLL_INTERVAL_S

    def _reload_registry(self) -> None:
        """Rebuild the client and reset the backoff. A running hub reloads the registry by itself."""
        try:
            self._client = HubClient.locate(self._runtime.home, timeout=POLL_INTERVAL_S)
        except PulseError as error:
            effect = "keeps its previous registry" if self._supervisor.process else "cannot start"
            alert_key = f"registry/{get_utc_now():%F}/{error}"
            self._record_event("refused", f"The hub {effect}: {error}", alert_key)
            return
        self._supervisor.failure_count, self._supervisor.restart_at = 0, 0.0
        if not self._consumers:
            runtime = self._runtime
            self._consumers = [
                PeriodicWorker("peer-signals", lambda: emit_signals(runtime), runtime.store),
                PeriodicWorker("peer-requests", lambda: process_requests(runtime), runtime.store),
            ]
            for loop in self._consumers:
                loop.start()

    def _start_hub(self) -> None:
        previous_pid, self._external_pid = self._external_pid, get_hub_pid(self._runtime.home)
        if self._external_pid is not None:
            if self._external_pid != previous_pid:
                self._record_event("found", f"A hub is already running as process {self._external_pid}.")
            return
        try:
            self._supervisor.start()
        except OSError as error:
            self._record_failure(f"failed to start: {error}")
        else:
            if not self._supervisor.failure_count:
                self._record_event("started", f"The hub was started, with {self._runtime.home.registry}.")

    def _spawn_hub(self) -> ChildProcess:
        home = self._runtime.home.path
        env = os.environ | {"PULSE_HOME": str(home), "PULSE_DATABASE_URL": self._runtime.database_url or ""}
        return ChildProcess(MAIN_MODULE, env=env, log_file=home / "hub.log", on_exit=self._loop.trigger_now)

    def _check_health(self) -> bool:
        """Probe the hub if that is due. A refused connection passes: it may still be on its previous port."""
        if not (self._client and self._supervisor.is_unresponsive(HEALTH_CHECK_INTERVAL_S)):
            return False
        try:
            self._client.status()
        except HubError as error:
            return isinstance(error, HubNotRunningError) or bool(error.status)
        return True

    def _record_failure(self, failure: str) -> None:
        self._supervisor.record_failure()
        text, count = f"The hub {failure.rstrip('.')}", self._supervisor.failure_count
        if count < ALERT_AFTER_FAILURES:
            self._record_event("restarted", f"{text}; restarting it.")
        elif count == ALERT_AFTER_FAILURES:
            text += f". It failed {count} consecutive times; Pulse keeps restarting it, and checks continue."
            self._record_event("down", text, alert_key=f"down/{get_utc_now():%F}")

    def _stop_hub(self) -> None:
        """Stop without waiting for LLM calls. An interrupted request is resumed at the next start."""
        for loop in self._consumers:
            loop.stop(0.5)
        self._supervisor.stop()
        self._consumers, self._client, self._registry_version = [], None, None

    def _record_event(self, event_type: str, text: str, alert_key: str = "") -> None:
        """Add an event. With `alert_key`, also add an internal alert, once per key."""
        with self._runtime.store.write_transaction() as db:
            events.add_event(db, f"hub.{event_type}", "hub", text, get_utc_now())
            if alert_key:
                alerts.add_internal_alert(db, f"hub/{alert_key}", text, get_utc_now())


def _get_file_version(file: Path) -> object:
    try:
        stat = file.stat()
        return stat.st_ino, stat.st_ctime_ns, stat.st_size
    except OSError as error:
        return error.strerror

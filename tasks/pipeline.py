"""The alert pipeline. No stage depends on Prefect, and the stages communicate through the database.

1. Schedule  tasks/monitor/scheduler.py         starts each check when it is due
2. Probe     tasks/monitor/probe.py             runs a check from tasks/checks/ to get a reading
3. Record    tasks/monitor/recorder.py          confirms state changes, opens incidents and queues alerts
4. Triage    tasks/triage.py                    suppresses, joins and batches alerts; collects their evidence
5. Diagnose  tasks/brain/diagnosis.py           calls the LLM and queues the notification
6. Dispatch  tasks/notifications/dispatcher.py  starts a sender for each channel queue in the outbox
7. Send      tasks/notifications/sender.py      sends, retries and fails over

Triage also fires the timers of tasks/escalation.py, which queue notifications without a diagnosis request.
`AlertPipeline` runs all but stage 5, which is a flow: deployments/services/brain.py starts it.
"""

from collections.abc import Callable
from datetime import timedelta

from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..models.deployment_names import PULSE
from ..models.notifications.notification import Notification
from ..models.pool import get_host_deployment_name
from ..store import alerts, events, incidents, pause_state
from ..store.notifications import outbox
from ..utils.commands import kill_running_commands
from .monitor.service import CheckService
from .monitor.watchdog import Watchdog
from .notifications.direct_sender import DirectSender
from .notifications.dispatcher import NotificationDispatcher, deliver_pending
from .pool import get_local_checks
from .reloader import ConfigReloader
from .runtime.clock_monitor import ClockMonitor
from .runtime.context import Runtime
from .runtime.periodic_worker import BackgroundService, PeriodicWorker
from .triage import run_triage
lazy from .actions.service import ActionService
lazy from .brain.diagnosis import list_pending_requests, run_diagnosis

_RELOAD_INTERVAL_S, _RELOAD_DEBOUNCE_S = 2.0, 0.5


class AlertPipeline:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.check_service = CheckService(runtime)
        self.paused: bool | None = None
        self._applied_config = runtime.resolved
        self._actions: BackgroundService | None = None
        self._reloader = None if runtime.deployed_config else ConfigReloader(runtime)
        self._delivery = NotificationDispatcher(runtime)
        store, topics = runtime.store, (alerts.TOPIC, incidents.TOPIC)
        self._triage = PeriodicWorker("triage", self._run_triage, store, topics, throttle=3)
        direct_sender = DirectSender(runtime, self._get_alerting_error, self.check_service.list_failing)
        self._clock_monitor = ClockMonitor(store)
        self._workers = (
            PeriodicWorker("clock", self._clock_monitor.check_clock, store),
            PeriodicWorker("settings", self._apply_settings, store, [pause_state.TOPIC]),
            self._triage,
            PeriodicWorker("watchdog", Watchdog(runtime, self._get_health_error).run_iteration, store),
            PeriodicWorker("direct-sender", direct_sender.check_outage, store),
        )

    def start(self) -> None:
        self._clock_monitor.check_clock()
        self.check_service.prune_removed_checks()
        checks = format_count(len(get_local_checks(self.runtime)), "check")
        self._record_event("watch.started", f"Pulse started{self._host_suffix}, with {checks}.")
        for service in (self.check_service, *self._workers, self._delivery):
            service.start()
        self.runtime.running_services.append(self)

    def stop(self) -> None:
        """Stop the threads, and store the readings that are still in memory."""
        self.runtime.running_services.remove(self)
        for service in (*self._workers, self._delivery, self.check_service):
            service.stop()
        if self._actions:
            self._actions.stop()
        kill_running_commands()
        self._record_event("watch.stopped", f"Pulse was stopped{self._host_suffix}.")

    @property
    def _host_suffix(self) -> str:
        return f" on {self.runtime.host}" if self.runtime.host else ""

    def _run_triage(self) -> float:
        return run_triage(self.runtime, awaited_checks=self.check_service.list_awaited())

    def _apply_settings(self) -> float:
        if self.paused is None:
            # Start the probes before the first reload, which takes seconds for a large file.
            self._apply_runtime_state()
        is_debouncing = self._reloader and self._reloader.poll_config()
        self._apply_runtime_state()
        return _RELOAD_DEBOUNCE_S if is_debouncing else _RELOAD_INTERVAL_S

    def _apply_runtime_state(self) -> None:
        resolved = self.runtime.resolved
        has_changed = resolved is not self._applied_config
        pause_state.resume_expired(self.runtime.store, get_utc_now())
        with self.runtime.store.read_transaction() as db:
            host = self.runtime.host
            paused = pause_state.is_paused(db, PULSE) or bool(
                host and pause_state.is_paused(db, get_host_deployment_name(host))
            )
        if has_changed or paused != self.paused:
            self.check_service.apply_config(paused=paused)
            self.paused = paused
        if has_changed:
            self.check_service.prune_removed_checks()
            self._applied_config = resolved
        if resolved.config.actions and not self._actions:
            self._actions = ActionService(self.runtime, self.check_service.probe_now)
            self._actions.start()

    def _get_alerting_error(self, *other_workers: PeriodicWorker) -> str:
        """Return the first error that keeps readings from becoming notifications, or ""."""
        workers = (*self.check_service.loops, self._triage, *other_workers)
        return next(filter(None, (worker.get_health_error() for worker in workers)), "")

    def _get_health_error(self) -> str:
        if error := self._get_alerting_error(*self._workers):
            return error
        with self.runtime.store.read_transaction() as db:
            failing = {
                health.channel for health in outbox.list_channel_health(db) if health.error and health.pending
            }
        return "no channel works" if failing >= self.runtime.config.routes.keys() else ""

    def _record_event(self, event_type: str, text: str) -> None:
        with self.runtime.store.write_transaction() as db:
            events.add_event(db, event_type, PULSE, text, get_utc_now())


def run_pipeline_once(runtime: Runtime) -> None:
    """Probe each check, confirm failures, and triage the alerts."""
    pipeline = runtime.find_service(AlertPipeline)
    if pipeline and not pipeline.paused:
        pipeline.check_service.probe_all_checks()
    else:
        ClockMonitor(runtime.store).check_clock()
        CheckService(runtime).run_once()
    run_triage(runtime, wait_for_batch=False)


def drain_queues(
    runtime: Runtime, timeout: timedelta, diagnose: Callable[[Runtime, int], object] | None = None
) -> list[Notification]:
    """Run stages 5 to 7 once, when no service does. Return the notifications unsent after `timeout`."""
    ClockMonitor(runtime.store).check_clock()
    for request_id in list_pending_requests(runtime):
        (diagnose or run_diagnosis)(runtime, request_id)
    return deliver_pending(runtime, timeout)

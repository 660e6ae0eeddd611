"""Connects the scheduler and the recorder: passes on probe results, and schedules re-probes."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from time import monotonic

from ...models.common.times import SECOND, get_utc_now
from ...models.incidents.incident import PendingTransition, Transition
from ...models.incidents.transitions import TransitionResult
from ...models.triage import MAX_BATCH_DELAY
from ...store import alerts
from ..changes.monitor import ChangeMonitor
from ..checks import Check
from ..pool import get_local_checks
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .anomalies import AnomalyMonitor
from .ping_trigger import PingTrigger
from .probe import ProbeResult, get_probe_timeout_s
from .recorder import IncidentRecorder
from .related_checks import RelatedCheckIndex
from .result_buffer import ResultBuffer
from .scheduler import CheckScheduler

FLUSH_INTERVAL_S = 15.0
MAX_PENDING_RESULTS = 20_000
"""The number of results buffered while the database is unwritable."""
MAX_BATCH_SIZE = 500
"""Bounds the time for which a backlog blocks other database writers."""
MAX_RELATED_PROBES = 20
"""The number of extra probes for one failure, in addition to its direct dependencies and dependents."""
CORROBORATED_REPROBE_DELAY = 3 * SECOND
"""The time between confirming probes while the alert of a related check waits for them."""


class CheckService:
    def __init__(
        self, runtime: Runtime, select_checks: Callable[[Runtime], dict[str, Check]] = get_local_checks
    ) -> None:
        self._runtime, self._select_checks = runtime, select_checks
        self._recorder = IncidentRecorder(runtime)
        self._anomalies = AnomalyMonitor(runtime)
        self._changes = ChangeMonitor(runtime)
        self._recorded = threading.Condition()
        self._results = ResultBuffer(MAX_PENDING_RESULTS)
        self._flush_at = monotonic() + FLUSH_INTERVAL_S
        self._is_failing: dict[str, bool] = {}
        self._related: dict[str, set[str]] = {}
        self._related_index = RelatedCheckIndex(runtime.resolved.relations, {})
        self._unconfirmed_failures: set[str] = set()
        self._scheduler = CheckScheduler(runtime, self._enqueue_result, lambda: self.loops[0].trigger_now())
        self._ping_trigger = PingTrigger(
            runtime.store, lambda name: self._is_failing.get(name, False), self._scheduler.probe_now
        )
        self.loops = (
            PeriodicWorker("scheduler", self._scheduler.run_iteration, runtime.store),
            PeriodicWorker("recorder", self._record_batch, runtime.store, throttle=1),
        )
        # It is not one of `loops`, whose errors mean that alerts are not raised.
        self._anomaly_worker = PeriodicWorker("anomaly-state", self._anomalies.sync_state, runtime.store)

    def start(self) -> None:
        for loop in (*self.loops, self._anomaly_worker, self._changes):
            loop.start()

    def stop(self) -> None:
        self._ping_trigger.stop()
        for loop in (*self.loops, self._anomaly_worker, self._changes):
            loop.stop()
        while self._results:
            self._record_batch()
        with self._recorded:
            self._recorder.flush_states()
        self._anomalies.save_state()

    def apply_config(self, *, paused: bool = False) -> None:
        """Schedule the checks of the current configuration, or none if `paused`."""
        checks = self._runtime.resolved.checks
        related = {name: set(check.depends_on) for name, check in checks.items()}
        for name, check in checks.items():
            for parent in check.depends_on:
                related[parent].add(name)
        self._related = related
        self._related_index = RelatedCheckIndex(self._runtime.resolved.relations, checks)
        selected = self._select_checks(self._runtime)
        self._scheduler.set_checks({} if paused else selected)
        self._ping_trigger.set_checks({} if paused else selected)
        self._anomalies.set_checks(selected.keys())
        self._anomaly_worker.trigger_now()
        self._changes.set_checks(selected.keys())

    def prune_removed_checks(self) -> None:
        with self._recorded:
            self._recorder.prune_checks(self._runtime.resolved.checks, get_utc_now())

    def run_once(self) -> None:
        """Start the service, probe every check until its state is confirmed, and stop."""
        self.apply_config()
        self.start()
        try:
            self.probe_all_checks()
        finally:
            self.stop()

    def probe_all_checks(self) -> None:
        """Block until each check has a new reading, and each state change is confirmed or dismissed."""
        checks, started_at = self._select_checks(self._runtime), get_utc_now()

        def is_confirmed() -> bool:
            states = (self._recorder.states.get(name) for name in checks)
            return all(
                state and state.checked_at >= started_at and not state.confirmation.unconfirmed
                for state in states
            )

        timeout_s = 60 + 3 * max(map(get_probe_timeout_s, checks.values()), default=0)
        self._scheduler.probe_now(checks)
        with self._recorded:
            self._recorded.wait_for(is_confirmed, timeout_s)
            self._recorder.flush_states()

    def probe_now(self, names: Iterable[str]) -> None:
        self._scheduler.probe_now(names)

    def list_failing(self) -> list[str]:
        """Return the checks whose last probe failed, even if the result could not be stored."""
        return [name for name, failed in self._is_failing.copy().items() if failed and name in self._related]

    def list_awaited(self) -> list[str]:
        """Return the checks whose extra probe or unrecorded failure may add an alert to the next batch."""
        return [*self._scheduler.list_awaited(), *self._results.list_failing_checks()]

    def _enqueue_result(self, result: ProbeResult) -> None:
        result = self._anomalies.detect_anomalies(result)
        self._is_failing[result.name] = result.reading.status.is_failing
        self._results.add_result(result)
        self.loops[1].trigger_now()
        self._changes.add_reading(result.name, result.reading)

    def _record_batch(self) -> float:
        batch = self._results.take_batch(MAX_BATCH_SIZE)
        with self._recorded:
            try:
                configured = [result for result in batch if result.name in self._related]
                outcomes = self._recorder.record_results(configured)
            except BaseException:
                self._results.restore_batch(batch)
                raise
            self._recorded.notify_all()
            for result, outcome in outcomes:
                self._schedule_reprobes(result.name, outcome)
            self._complete_pending_alerts([result for result, _ in outcomes])
            if monotonic() >= self._flush_at:
                self._recorder.flush_states(include_open=False)
                self._flush_at = monotonic() + FLUSH_INTERVAL_S
        return 0 if self._results else self._flush_at - monotonic()

    def _schedule_reprobes(self, name: str, outcome: TransitionResult) -> None:
        if outcome.confirmation.unconfirmed is PendingTransition.FAILURE:
            self._unconfirmed_failures.add(name)
        else:
            self._unconfirmed_failures.discard(name)
        if outcome.confirmation.unconfirmed:
            self._scheduler.schedule_reprobe(name)
        # Probe dependencies and dependents together, regardless of their intervals.
        if outcome.confirmation.streak == 1:
            is_failing = outcome.confirmation.pending_transition is PendingTransition.FAILURE
            states = ((other, self._recorder.states.get(other)) for other in self._related.get(name, ()))
            self._scheduler.probe_now(
                other for other, state in states if state and state.reading.status.is_failing != is_failing
            )
        elif outcome.transition is Transition.RECOVERED:
            self._scheduler.probe_now(self._related.get(name, ()))
        # Logs are read again at the confirmation, because errors often follow the first failed probe.
        is_confirmed = outcome.transition in (Transition.OPENED, Transition.REOPENED, Transition.WORSENED)
        if outcome.confirmation.streak == 1 or is_confirmed:
            is_recovery = outcome.confirmation.pending_transition is PendingTransition.RECOVERY
            self._probe_related(name, is_recovery=is_recovery)

    def _complete_pending_alerts(self, results: Sequence[ProbeResult]) -> None:
        """Probe the checks related to a new log error, and expedite confirmations that an alert awaits."""
        if not (failures := [result for result in results if result.reading.status.is_failing]):
            return
        with self._runtime.store.read_transaction() as db:
            alerting_checks = alerts.list_untriaged_checks(db, get_utc_now() - MAX_BATCH_DELAY)
        for result in failures:
            if result.check.raises_own_alerts and result.name in alerting_checks:
                self._probe_related(result.name, is_recovery=False)
        relations = self._runtime.resolved.relations
        components = {relations.get_component_id(name) for name in alerting_checks}
        for name in self._unconfirmed_failures:
            if relations.get_component_id(name) in components:
                self._scheduler.schedule_reprobe(name, CORROBORATED_REPROBE_DELAY)

    def _probe_related(self, name: str, *, is_recovery: bool) -> None:
        """Read the related logs, and probe the related checks whose state may have changed with `name`."""
        states = self._recorder.states
        candidates = (
            other
            for other, is_log in self._related_index.iter_checks(name, include_host=not is_recovery)
            if (state := states.get(other))
            and (is_log or state.reading.status.is_failing == is_recovery)
            and not state.confirmation.unconfirmed
        )
        self._scheduler.probe_related(islice(candidates, MAX_RELATED_PROBES))

"""Runs anomaly detection on probe results, and saves the detectors' state."""

import threading
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import batched
from time import monotonic

from ...models.checks.readings import Reading, Status, get_worst_status
from ...models.metrics.anomaly import Anomaly
from ...models.metrics.tracker import MAX_TRACKED_METRICS, CheckTracker
from ...models.metrics.units import get_unit
from ...store.metrics import detectors
from ..runtime.context import Runtime
from .probe import ProbeResult

SAVE_INTERVAL_S = 3600
"""A crash loses what the detectors learned in at most this time."""
_BATCH_SIZE = 100


class AnomalyMonitor:
    """`detect_anomalies` never waits for the database. `sync_state` does, in a worker thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._checks: Collection[str] = ()
        self._trackers: dict[str, CheckTracker] = {}
        self._lock = threading.Lock()
        self._save_at = monotonic() + SAVE_INTERVAL_S

    def set_checks(self, names: Collection[str]) -> None:
        self._checks = names

    def detect_anomalies(self, result: ProbeResult) -> ProbeResult:
        """Return `result` with its new anomalies, and as a failure while `alert_on_anomaly` matches one.

        Failures and maintenance are not learned, so that they do not widen the usual range.
        """
        config, tracker = self._runtime.config, self._trackers.get(result.name)
        if not tracker or result.is_outage or config.find_maintenance(result.name, result.at):
            return result
        with self._lock:
            local_time = result.at.astimezone(config.timezone)
            anomalies = tracker.observe_reading(result.reading, local_time, result.check.interval)
            alerting = {
                metric: anomaly
                for metric, anomaly in tracker.active_anomalies.items()
                if any(fnmatchcase(metric, pattern) for pattern in result.check.alert_on_anomaly)
            }
        if alerting:
            severity = result.check.severity or Status.ERROR
            status = get_worst_status(severity, result.reading.status)
            reading = _build_failure(result.reading, alerting, status)
            result = replace(result, reading=reading, is_anomaly_failure=severity.is_failing)
        return replace(result, anomalies=anomalies) if anomalies else result

    def sync_state(self) -> float:
        """Load the trackers of new checks, and save all of them when that is due."""
        for names in batched(set(self._checks) - self._trackers.keys(), _BATCH_SIZE, strict=False):
            with self._runtime.store.read_transaction() as db:
                stored = detectors.load_trackers(db, names)
            self._trackers |= {name: stored.get(name) or CheckTracker() for name in names}
        if monotonic() >= self._save_at:
            self.save_state()
        return self._save_at - monotonic()

    def save_state(self) -> None:
        self._trackers = {name: item for name, item in self._trackers.items() if name in self._checks}
        learned = [(name, tracker) for name, tracker in self._trackers.items() if tracker.metrics]
        for batch in batched(learned, _BATCH_SIZE, strict=False):
            with self._lock:
                states = {name: detectors.serialize_tracker(tracker) for name, tracker in batch}
            with self._runtime.store.write_transaction() as db:
                detectors.save_trackers(db, states)
        self._save_at = monotonic() + SAVE_INTERVAL_S


def list_unmatched_patterns(result: ProbeResult) -> list[str]:
    """Return a warning for each entry of `alert_on_anomaly` that selects no monitored metric of `result`."""
    if result.is_outage:
        return []
    metrics = [name for name in result.reading.metrics if not get_unit(name).is_clock]
    metrics = list(dict.fromkeys([*metrics, *result.check.delayed_metrics]))
    available = f"its metrics are {', '.join(metrics[:MAX_TRACKED_METRICS])}" if metrics else "it has none"
    return [
        f"alert_on_anomaly: {pattern!r} matches no metric on which anomalies are detected; {available}"
        for pattern in result.check.alert_on_anomaly
        if not any(fnmatchcase(metric, pattern) or fnmatchcase(pattern, metric) for metric in metrics)
    ]


def _build_failure(reading: Reading, anomalies: dict[str, Anomaly], status: Status) -> Reading:
    summary = "; ".join(anomaly.format_message(metric) for metric, anomaly in anomalies.items())
    changes = {"status": status, "message": f"anomaly: {summary}\n{reading.message}", "cause": "anomaly"}
    return Reading.model_validate(dict(reading) | changes | {"parts": tuple(anomalies)})

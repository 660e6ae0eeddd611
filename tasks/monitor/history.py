"""Buffers samples, rollups, uptime and anomalies, and writes them in batches."""

from collections import deque
from datetime import datetime

from ...models.checks.readings import Status
from ...models.metrics.anomaly import ANOMALY_EVENT, Anomaly
from ...models.metrics.history import FIVE_MINUTES, Availability, Rollup, Sample, floor_time, split_interval
from ...store import Db, events
from ...store.metrics import history
from ..runtime.context import Runtime
from .probe import ProbeResult, get_probe_timeout_s

MAX_BUFFERED_SAMPLES = 50_000
"""While the database is unwritable, older samples are discarded. Their rollups are kept."""


class HistoryBuffer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._samples: deque[Sample] = deque(maxlen=MAX_BUFFERED_SAMPLES)
        self._anomalies: list[tuple[str, str, Anomaly]] = []
        self._rollups: dict[tuple[str, datetime], Rollup] = {}
        self._changed_checks: set[str] = set()
        self._checks_with_uptime: set[str] = set()
        self._written_keys: list[tuple[str, datetime]] = []
        self._latest: dict[str, tuple[datetime, Availability | None]] = {}

    def add_result(self, result: ProbeResult) -> None:
        name, time = result.name, result.at
        sample = Sample(name, time, result.reading.status, result.reading.numeric_fields)
        self._samples.append(sample)
        self._anomalies += ((name, metric, anomaly) for metric, anomaly in result.anomalies.items())
        self._add_rollup(Rollup.from_sample(sample))

        # A result holds until the next one, unless that is overdue: the time in between then has no data.
        previous_time, previous_state = self._latest.get(name, (time, None))
        max_age_s = 2 * result.check.interval.total_seconds() + get_probe_timeout_s(result.check)
        if previous_state and (time - previous_time).total_seconds() <= max_age_s:
            for rollup in split_interval(name, previous_time, time, previous_state):
                self._add_rollup(rollup)
            if name not in self._checks_with_uptime:  # a new check would show "no data" for five minutes
                self._checks_with_uptime.add(name)
                self._changed_checks.add(name)
        state = self._get_availability(result)
        self._latest[name] = time, state
        if state is not previous_state or state is Availability.DOWN:
            self._changed_checks.add(name)

    def write_pending(self, db: Db, *, include_open: bool) -> None:
        """Write the buffer. Call `clear_written` after the commit.

        Without `include_open`, a rollup waits until its five minutes end unless its check is down, has
        changed state or has its first uptime. That saves rewriting the same pages after every probe.
        """
        history.add_samples(db, self._samples)
        self._written_keys = [
            (name, start)
            for name, start in self._rollups
            if include_open
            or name in self._changed_checks
            or start != floor_time(self._latest[name][0], FIVE_MINUTES)
        ]
        history.merge_rollups(db, [self._rollups[key] for key in self._written_keys])
        for name, metric, anomaly in self._anomalies:
            data = {"metric": metric} | anomaly.event_data
            events.add_event(db, ANOMALY_EVENT, name, anomaly.format_message(metric), anomaly.time, **data)

    def clear_written(self) -> None:
        for key in self._written_keys:
            del self._rollups[key]
        for buffer in (self._samples, self._anomalies, self._changed_checks, self._written_keys):
            buffer.clear()

    def _add_rollup(self, rollup: Rollup) -> None:
        key = rollup.check, floor_time(rollup.start, FIVE_MINUTES)
        if key not in self._rollups:
            self._rollups[key] = Rollup(*key, last_at=key[1])
        self._rollups[key].add_rollup(rollup)

    def _get_availability(self, result: ProbeResult) -> Availability | None:
        if self._runtime.config.find_maintenance(result.name, result.at):
            return Availability.MAINTENANCE
        if result.reading.status is Status.UNKNOWN:
            return None
        return Availability.DOWN if result.is_outage else Availability.UP

"""Starts each check's probes on schedule, without blocking on a probe or on the database."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from math import floor, inf
from time import monotonic
from typing import Any

from ...models.common.times import MINUTE, SECOND
from ...models.incidents.transitions import REPROBE_DELAY
from ...models.relations import CheckRelations
from ..checks import Check
from ..runtime.context import Runtime
from .probe import MAX_PROBES_PER_SECOND, ProbeResult, build_timeout_result, get_probe_timeout_s, start_probe
from .timer_queue import TimerQueue

MAX_SLEEP_S = 5.0
MAX_STARTS_PER_ITERATION = 100
"""Keeps an iteration short while the schedule is overdue, so that the worker can stop and is not stalled."""
MIN_RELATED_PROBE_INTERVAL_S = 5.0
"""However many checks fail, each related check gets at most one extra probe in this time."""
MIN_STAGGERED_INTERVAL, MAX_STAGGERED_INTERVAL = 30 * SECOND, 5 * MINUTE
_PHASE_STEP = 0.618
"""Multiples of the golden ratio are evenly distributed modulo 1, for any number of consecutive ones."""


@dataclass(eq=False)
class _ScheduleEntry:
    name: str
    check: Check
    due_at: float
    """The next time on a fixed grid, so that the probes never drift."""
    phase_s: float = 0
    """How much earlier than one interval the second probe is due."""
    extra_probe_at: float = inf
    """The time of an additional probe outside the grid."""
    started_at: float = -inf
    related_probe_at: float = -inf
    """The time of the latest probe that another check's failure requested."""
    running: bool = False
    deadline: float | None = None
    """When the running probe times out. None if no probe is running, or it has already timed out."""
    saved_state: dict[str, Any] = field(default_factory=dict[str, Any])

    @property
    def urgent_event_at(self) -> float:
        """The time of the running probe's timeout, or else of the extra probe."""
        return self.extra_probe_at if self.deadline is None else self.deadline


class CheckScheduler:
    """If the CPU cannot keep up, timeouts and extra probes, which confirm failures, precede routine ones."""

    def __init__(
        self, runtime: Runtime, on_result: Callable[[ProbeResult], None], wake: Callable[[], None]
    ) -> None:
        """`wake` requests an immediate call of `run_iteration`."""
        self._runtime, self._on_result, self._wake = runtime, on_result, wake
        self._entries: dict[str, _ScheduleEntry] = {}
        self._urgent = TimerQueue[_ScheduleEntry](lambda entry: entry.urgent_event_at)
        self._routine = TimerQueue[_ScheduleEntry](lambda entry: entry.due_at)
        self._lock = threading.Lock()
        self._next_iteration = 0.0

    def set_checks(self, checks: Mapping[str, Check]) -> None:
        """Replace the scheduled checks. An unchanged check keeps its schedule and its `saved_state`."""
        phases = compute_phases(checks, self._runtime.resolved.relations)
        with self._lock:
            kept = {name: entry for name, entry in self._entries.items() if checks.get(name) == entry.check}
            added = _assign_start_times(name for name in checks if name not in kept)
            self._entries = kept | {
                name: _ScheduleEntry(name, checks[name], due, phases.get(name, 0))
                for name, due in added.items()
            }
            for queue in (self._urgent, self._routine):
                queue.replace_items(self._entries.values())
        self._wake()

    def probe_now(self, names: Iterable[str]) -> None:
        for name, at in _assign_start_times(names).items():
            if entry := self._entries.get(name):
                self._schedule_extra_probe(entry, at)

    def probe_related(self, names: Iterable[str]) -> None:
        """Probe `names` as soon as `MIN_RELATED_PROBE_INTERVAL_S` allows, unless already scheduled."""
        for name, at in _assign_start_times(names).items():
            if (entry := self._entries.get(name)) and entry.related_probe_at <= entry.started_at:
                entry.related_probe_at = max(at, entry.related_probe_at + MIN_RELATED_PROBE_INTERVAL_S)
                self._schedule_extra_probe(entry, entry.related_probe_at)

    def list_awaited(self) -> list[str]:
        """Return the checks whose probe from `probe_related` is due or running."""
        now = monotonic()
        with self._lock:
            return [
                name
                for name, entry in self._entries.items()
                if (entry.running or entry.started_at < entry.related_probe_at)
                and 0 <= now - entry.related_probe_at < get_probe_timeout_s(entry.check)
            ]

    def schedule_reprobe(self, name: str, max_delay: timedelta = REPROBE_DELAY) -> None:
        """Schedule the early probe that confirms a state change."""
        if entry := self._entries.get(name):
            delay = min(entry.check.interval, max_delay)
            self._schedule_extra_probe(entry, entry.started_at + delay.total_seconds())

    def run_iteration(self) -> float:
        for _ in range(MAX_STARTS_PER_ITERATION):
            with self._lock:
                now = monotonic()
                if not (entry := self._urgent.pop_due(now) or self._routine.pop_due(now)):
                    next_times = self._urgent.get_next_time(), self._routine.get_next_time()
                    self._next_iteration = min(now + MAX_SLEEP_S, *next_times)
                    return self._next_iteration - now
                if entry.deadline is not None and entry.deadline > now:
                    entry.extra_probe_at = now  # the routine probe follows the running one
                    continue
                was_running = entry.running
                self._advance_entry(entry, now)
                if was_running:
                    # A thread cannot be killed, so no second probe starts. Each missed probe is a timeout.
                    self._on_result(build_timeout_result(entry.name, entry.check))
                    continue
            # Under load a thread is slow to start, and results must not wait for the lock meanwhile.
            self._start_probe(entry)
        return 0

    def _advance_entry(self, entry: _ScheduleEntry, now: float) -> None:
        entry.deadline = None if entry.running else now + get_probe_timeout_s(entry.check)
        entry.running, entry.started_at, entry.extra_probe_at = True, now, inf
        entry.related_probe_at = min(entry.related_probe_at, now)
        self._urgent.add_item(entry)
        if entry.due_at <= now:
            interval_s = entry.check.interval.total_seconds()
            entry.due_at, entry.phase_s = entry.due_at - entry.phase_s, 0
            entry.due_at += interval_s * (floor((now - entry.due_at) / interval_s) + 1)
            self._routine.add_item(entry)

    def _start_probe(self, entry: _ScheduleEntry) -> None:
        on_result = partial(self._finish_probe, entry)
        try:
            start_probe(self._runtime, entry.name, entry.check, entry.saved_state, on_result)
        except BaseException:
            with self._lock:
                entry.running, entry.deadline = False, None
            self._schedule_extra_probe(entry, monotonic())
            raise

    def _finish_probe(self, entry: _ScheduleEntry, result: ProbeResult) -> None:
        with self._lock:
            late = entry.deadline is None
            entry.running, entry.deadline = False, None
            if self._entries.get(result.name) is not entry:
                return  # the check was changed or removed during the probe
        # A late pass counts as a timeout, or an always-slow check would appear healthy half the time.
        is_late_pass = late and not result.reading.status.is_failing
        self._on_result(build_timeout_result(result.name, entry.check) if is_late_pass else result)
        with self._lock:
            if result.reading.data.get("behind_bytes"):
                entry.extra_probe_at = min(entry.extra_probe_at, monotonic())
            self._enqueue_urgent_event(entry)

    def _schedule_extra_probe(self, entry: _ScheduleEntry, at: float) -> None:
        with self._lock:
            if at < entry.extra_probe_at:
                entry.extra_probe_at = at
                self._enqueue_urgent_event(entry)

    def _enqueue_urgent_event(self, entry: _ScheduleEntry) -> None:
        if self._entries.get(entry.name) is entry:
            self._urgent.add_item(entry)
            if entry.urgent_event_at < self._next_iteration:
                self._wake()


def compute_phases(checks: Mapping[str, Check], relations: CheckRelations) -> dict[str, float]:
    """Return offsets in seconds that distribute the probes of related checks over their interval.

    The first of them to fail triggers the others, so an outage is detected sooner with no additional probes.
    """
    counts = Counter[str]()
    phases: dict[str, float] = {}
    for name, check in sorted(checks.items(), key=lambda item: (type(item[1]).__name__, item[0])):
        if MIN_STAGGERED_INTERVAL <= check.interval <= MAX_STAGGERED_INTERVAL:
            component = relations.get_component_id(name)
            phases[name] = counts[component] * _PHASE_STEP % 1 * check.interval.total_seconds()
            counts[component] += 1
    return phases


def _assign_start_times(names: Iterable[str]) -> dict[str, float]:
    """Return staggered start times, so that a large number of probes does not saturate the CPU."""
    now = monotonic()
    return {name: now + index / MAX_PROBES_PER_SECOND for index, name in enumerate(names)}

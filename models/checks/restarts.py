"""Detects crash loops from restart counters. A service in a crash loop is running at most probes."""

from datetime import datetime, timedelta
from typing import NamedTuple

from ..common.times import MINUTE, format_duration

MIN_RESTARTS = 3
MIN_WINDOW = 15 * MINUTE
MIN_STABLE_UPTIME = MINUTE


class _History(NamedTuple):
    observed_at: datetime
    restart_count: int
    restart_times: list[datetime]
    has_been_stable: bool


class RestartTracker:
    """The recent automatic restarts of one check's containers or units."""

    def __init__(self, probe_interval: timedelta) -> None:
        self._window = max(MIN_WINDOW, MIN_RESTARTS * probe_interval)
        self._histories: dict[str, _History] = {}

    def detect_crash_loop(self, key: str, restart_count: int, uptime: timedelta, now: datetime) -> str:
        """Record the counter of `key`. Return a description of its crash loop, or "" if there is none."""
        previous = self._histories.get(key)
        if previous is None or restart_count < previous.restart_count:  # a manual start resets the counter
            previous = _History(now, restart_count, [], False)
        # Clamped to `now`, so that restarts still expire after the clock steps back.
        times = [min(at, now) for at in previous.restart_times if now - at < self._window]
        times += [now] * min(restart_count - previous.restart_count, MIN_RESTARTS)
        has_been_stable = previous.has_been_stable or uptime >= MIN_STABLE_UPTIME
        self._histories[key] = _History(now, restart_count, times[-MIN_RESTARTS:], has_been_stable)
        if len(times) >= MIN_RESTARTS:
            window = format_duration(self._window)
            return f"{restart_count:,} restarts, at least {MIN_RESTARTS} of them within {window}"
        # The times of restarts before the first probe are unknown, so the uptime decides.
        if restart_count >= MIN_RESTARTS and not has_been_stable:
            return f"{restart_count:,} restarts, the last within {format_duration(MIN_STABLE_UPTIME)}"
        return ""

    def prune_histories(self, now: datetime) -> None:
        """Drop the containers or units that were not observed within the window."""
        items = self._histories.items()
        self._histories = {key: value for key, value in items if now - value.observed_at < self._window}

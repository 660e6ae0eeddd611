"""Supervision of one child process: start, hang detection, failure count, restart backoff and stop."""

import time
from collections.abc import Callable
from math import inf

from ..models.common.backoff import compute_backoff
from .child_process import STOP_TIMEOUT_S, ChildProcess


def compute_restart_delay(failure_count: int) -> float:
    """Return 0, 1, 3, 7, ... up to 60 seconds, so that the first restart is immediate."""
    return compute_backoff(failure_count, 1.0, 61.0) - 1


class ProcessSupervisor:
    """Has no thread: its owner polls it. A response after `stable_uptime_s` resets `failure_count`."""

    def __init__(
        self,
        spawn: Callable[[], ChildProcess],
        compute_delay: Callable[[int], float] = compute_restart_delay,
        stable_uptime_s: float = inf,
    ) -> None:
        self._spawn, self._compute_delay, self._stable_uptime_s = spawn, compute_delay, stable_uptime_s
        self.process: ChildProcess | None = None
        self.failure_count = 0
        self.started_at = self.responded_at = self.restart_at = 0.0

    @property
    def is_start_due(self) -> bool:
        return self.process is None and time.monotonic() >= self.restart_at

    def start(self) -> None:
        self.started_at = self.responded_at = time.monotonic()
        self.process = self._spawn()

    def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        process, self.process = self.process, None
        if process:
            process.stop(timeout_s)

    def is_unresponsive(self, timeout_s: float) -> bool:
        return self.process is not None and time.monotonic() - self.responded_at > timeout_s

    def detect_failure(self, check_health: Callable[[], bool], hang_timeout_s: float) -> str:
        """Return a description of the process's exit or hang, or "" if there is neither."""
        if self.process and (description := self.process.exit_description):
            return description
        if self.process and check_health():
            self.record_response()
            return ""
        return "hung" if self.is_unresponsive(hang_timeout_s) else ""

    def record_response(self) -> None:
        self.responded_at = time.monotonic()

    def record_failure(self) -> None:
        """Kill the process, increment `failure_count` and schedule the restart."""
        self.stop(timeout_s=0)
        if self.responded_at - self.started_at > self._stable_uptime_s:
            self.failure_count = 0
        self.restart_at = time.monotonic() + self._compute_delay(self.failure_count)
        self.failure_count += 1

"""The circuit breaker that skips a collector after repeated failures."""

import shlex
from datetime import datetime, timedelta
from typing import Self

from ..common.base import Model
from ..common.masking import Masked

MAX_FAILURES = 3


class CircuitBreaker(Model):
    collector: str
    failures: int = 0
    """The number of consecutive failed runs."""
    cause: Masked = ""
    failed_at: datetime | None = None

    @property
    def is_open(self) -> bool:
        return self.failures >= MAX_FAILURES

    @property
    def summary(self) -> str:
        if self.is_open:
            return "open"
        return f"closed, {self.failures} of {MAX_FAILURES} failures" if self.failures else "closed"

    def get_retry_time(self, cooldown: timedelta | None) -> datetime | None:
        """Return when an open breaker allows one more run, or None if that requires a reset."""
        return self.failed_at + cooldown if self.failed_at and cooldown else None

    def is_blocking(self, now: datetime, cooldown: timedelta | None) -> bool:
        retry_at = self.get_retry_time(cooldown)
        return self.is_open and (retry_at is None or now < retry_at)

    def with_failure(self, cause: str, now: datetime) -> Self:
        return type(self)(collector=self.collector, failures=self.failures + 1, cause=cause, failed_at=now)


def format_reset_command(collector: str) -> str:
    return f"pulse breaker reset {shlex.quote(collector)}"

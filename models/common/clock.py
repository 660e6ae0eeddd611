"""Detects that the wall clock was set back, by comparing it with the monotonic clock."""

from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Self

from .base import Model
from .times import SECOND, get_utc_now

CLOCK_TOLERANCE = 5 * SECOND
"""Smaller steps, and smaller differences between the clocks of two hosts, are ignored."""


class ClockSample(Model):
    time: datetime
    monotonic_s: float
    boot_id: str
    """Identifies the origin of the monotonic clock. Empty except on Linux."""

    @classmethod
    def read_clocks(cls) -> Self:
        return cls(time=get_utc_now(), monotonic_s=monotonic(), boot_id=_read_boot_id())

    def get_step(self, previous: ClockSample) -> timedelta:
        """Return how far the wall clock was stepped since `previous`. Negative means that it was set back.

        Across a reboot or a suspend the monotonic clock undercounts, so the result errs towards positive.
        """
        elapsed_s = self.monotonic_s - previous.monotonic_s if self.boot_id == previous.boot_id else 0
        return self.time - previous.time - SECOND * max(elapsed_s, 0)


@cache
def _read_boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""

"""The interval in which a failure started, against which the timing of evidence is measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Self

from ..common.times import MINUTE, SECOND
from ..metrics.history import Sample

LOG_LOOKBACK = 5 * MINUTE
_CLOCK_TOLERANCE, _DETECTION_DELAY = 2 * SECOND, 30 * SECOND


@dataclass(frozen=True)
class FailureWindow:
    healthy_at: datetime
    """When a failing check last passed."""
    failed_at: datetime
    now: datetime
    recovered_at: datetime | None = None
    """When the previous failure of the same checks ended."""

    @classmethod
    def from_samples(cls, histories: Iterable[Sequence[Sample]], failed_at: datetime, now: datetime) -> Self:
        """Build the window from the samples of each failing check, oldest first."""
        passes: list[datetime] = []
        recoveries: list[datetime] = []
        for history in histories:
            samples = [sample for sample in history if sample.time < failed_at]
            passes += (sample.time for sample in samples if not sample.status.is_failing)
            # A single pass between failures is an intermittent failure, and not a recovery.
            recoveries += (
                second.time
                for first, second in pairwise(samples[:-1])
                if first.status.is_failing and not second.status.is_failing
            )
        return cls(max(passes, default=failed_at - MINUTE), failed_at, now, max(recoveries, default=None))

    @property
    def logs_since(self) -> datetime:
        """The time that divides a log into its recent part and its baseline."""
        since = min(self.healthy_at - MINUTE, self.failed_at - 2 * MINUTE)
        return max(since, self.failed_at - LOG_LOOKBACK, self.recovered_at or since)

    def get_age_s(self, first: datetime, last: datetime) -> float:
        """Return the time between this window and an observation that lasted from `first` to `last`."""
        gaps = self.healthy_at - _CLOCK_TOLERANCE - last, first - self.failed_at - _DETECTION_DELAY
        return max(max(gaps) / SECOND, 0)

    def precedes_recovery(self, time: datetime) -> bool:
        """Return whether `time` belongs to the previous failure or to its repair."""
        return self.recovered_at is not None and time < self.recovered_at

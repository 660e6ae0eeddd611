"""Detects sustained growth of a metric towards its limit, such as a memory leak."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from ..common.times import DAY
from .anomaly import Anomaly, AnomalyKind
from .baselines import Floats, create_floats
from .forecast import estimate_time_to_full

SAMPLE_INTERVAL_S, MAX_SAMPLES = 300, 32
MAX_AGE_S = 2 * 86_400
MAX_FORECAST = 7 * DAY
MAX_EXTRAPOLATION = 12
"""A forecast reaches at most this many times as far ahead as the trend has lasted."""
RESET_DROP = 0.2
"""A drop by this fraction, as after a restart, starts a new trend."""
COOLDOWN_S = 86_400


@dataclass(slots=True)
class GrowthDetector:
    times_s: Floats = field(default_factory=create_floats)
    values: Floats = field(default_factory=create_floats)
    reported_at_s: float = 0
    is_growing: bool = False
    """Whether the trend continues, however distant the limit is."""

    def observe_sample(self, time: datetime, value: float, limit: float) -> Anomaly | None:
        """Learn from the sample, and return an anomaly if the trend reaches `limit` within `MAX_FORECAST`."""
        time_s, times_s, values = time.timestamp(), self.times_s, self.values
        if times_s and (time_s < times_s[-1] or value < (1 - RESET_DROP) * values[-1]):
            del times_s[:], values[:]
            self.reported_at_s = 0
        if times_s and time_s - times_s[-1] < SAMPLE_INTERVAL_S:
            return None
        self._append_sample(time_s, value)
        times = [datetime.fromtimestamp(seconds, UTC) for seconds in times_s]
        remaining = estimate_time_to_full(
            [(at, limit - used) for at, used in zip(times, values, strict=True)]
        )
        self.is_growing = remaining is not None
        if remaining is None or time_s - self.reported_at_s < COOLDOWN_S:
            return None
        if remaining > min(MAX_FORECAST, MAX_EXTRAPOLATION * (times[-1] - times[0])):
            return None
        if 2 * max(after - before for before, after in pairwise(values)) > value - values[0]:
            return None  # one step accounts for most of the growth
        self.reported_at_s = time_s
        return Anomaly(time, AnomalyKind.GROWTH, value, values[0], limit, time_to_limit=remaining)

    def _append_sample(self, time_s: float, value: float) -> None:
        times_s, values = self.times_s, self.values
        times_s.append(time_s)
        values.append(value)
        while time_s - times_s[0] > MAX_AGE_S:
            del times_s[0], values[0]
        if len(times_s) > MAX_SAMPLES:
            # Drop the sample with the nearest neighbours, which keeps the rest evenly spaced.
            index = min(range(1, MAX_SAMPLES), key=lambda index: times_s[index + 1] - times_s[index - 1])
            del times_s[index], values[index]

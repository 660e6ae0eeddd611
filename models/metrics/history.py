"""The stored history of a check: samples, their rollups, and uptime."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from ..checks.readings import Status, get_worst_status
from ..common.times import DAY, HOUR, MINUTE

SAMPLE_RETENTION = 48 * HOUR
FIVE_MINUTES, FIVE_MINUTE_RETENTION = 5 * MINUTE, 30 * DAY
UPTIME_PERIODS = {"24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY, "365d": 365 * DAY}

_EPOCH = datetime.fromtimestamp(0, UTC)


class Sample(NamedTuple):
    """The result of one probe."""

    check: str
    time: datetime
    status: Status
    metrics: dict[str, float]


class Availability(StrEnum):
    UP = "up"
    DOWN = "down"
    MAINTENANCE = "maintenance"


class Uptime(NamedTuple):
    """How a period was spent. The rest of it has no data: Pulse was stopped, or the status was `unknown`."""

    up_s: float = 0
    down_s: float = 0
    maintenance_s: float = 0
    pending_s: float = 0
    """Time that is not stored yet, and so is not missing: buffered readings, and the rest of this hour."""

    @property
    def recorded_s(self) -> float:
        return self.up_s + self.down_s + self.maintenance_s

    @property
    def ratio(self) -> float | None:
        """The share of the monitored time outside maintenance in which the check passed."""
        monitored_s = self.up_s + self.down_s
        return self.up_s / monitored_s if monitored_s else None

    def get_no_data_s(self, period: timedelta) -> float:
        return max(period.total_seconds() - self.recorded_s - self.pending_s, 0)

    def format_percent(self) -> str:
        """Round down, so that any downtime shows as less than 100%."""
        if self.ratio is None:
            return "maintenance" if self.maintenance_s else "no data"
        return "100%" if not self.down_s else f"{min(int(self.ratio * 10_000), 9999) / 100:.2f}%"


class MetricRange(NamedTuple):
    minimum: float
    maximum: float
    sample_count: int


@dataclass(slots=True)
class Rollup:
    """The aggregate of a check's probes in five minutes or in an hour."""

    check: str
    start: datetime
    last_at: datetime
    probes: int = 0
    failures: int = 0
    worst: Status = Status.OK
    metrics: dict[str, float] = field(default_factory=dict[str, float])
    """The mean of each metric."""
    ranges: dict[str, MetricRange] = field(default_factory=dict[str, MetricRange])
    """Missing for a metric of which only one value is known."""
    up_s: float = 0
    down_s: float = 0
    maintenance_s: float = 0

    @classmethod
    def from_sample(cls, sample: Sample) -> Rollup:
        check, time, status, metrics = sample
        return cls(check, time, time, 1, int(status.is_failing), status, metrics)

    @property
    def uptime(self) -> Uptime:
        return Uptime(self.up_s, self.down_s, self.maintenance_s)

    @property
    def midpoint(self) -> datetime:
        """The time that the means stand for."""
        return self.start + (self.last_at - self.start) / 2

    def get_range(self, metric: str) -> MetricRange:
        return self.ranges.get(metric) or MetricRange(self.metrics[metric], self.metrics[metric], 1)

    def limit_uptime(self, step: timedelta) -> None:
        """Scale the durations down to `step`. They exceed it if the clock was set back."""
        if (excess := self.uptime.recorded_s / step.total_seconds()) > 1:
            self.up_s /= excess
            self.down_s /= excess
            self.maintenance_s /= excess

    def add_rollup(self, other: Rollup) -> None:
        self.last_at = max(self.last_at, other.last_at)
        self.probes += other.probes
        self.failures += other.failures
        self.worst = get_worst_status(self.worst, other.worst)
        self.up_s += other.up_s
        self.down_s += other.down_s
        self.maintenance_s += other.maintenance_s
        for metric, mean in other.metrics.items():
            low, high, count = other.get_range(metric)
            if metric in self.metrics:
                own = self.get_range(metric)
                mean += (self.metrics[metric] - mean) * own.sample_count / (own.sample_count + count)
                low, high, count = min(low, own.minimum), max(high, own.maximum), count + own.sample_count
            self.metrics[metric] = mean
            if count > 1:
                self.ranges[metric] = MetricRange(low, high, count)


def floor_time(time: datetime, step: timedelta) -> datetime:
    return _EPOCH + (time - _EPOCH) // step * step


def aggregate_rollups(rollups: Iterable[Rollup], step: timedelta) -> list[Rollup]:
    """Merge `rollups` into one for each check and `step`, in the order of first occurrence."""
    merged: dict[tuple[str, datetime], Rollup] = {}
    for rollup in rollups:
        key = rollup.check, floor_time(rollup.start, step)
        if key not in merged:
            merged[key] = Rollup(*key, last_at=key[1])
        merged[key].add_rollup(rollup)
    return list(merged.values())


def split_interval(check: str, start: datetime, end: datetime, state: Availability) -> Iterator[Rollup]:
    """Yield rollups that count the time from `start` to `end` as `state`, one for each five minutes."""
    while start < end:
        stop = min(floor_time(start, FIVE_MINUTES) + FIVE_MINUTES, end)
        rollup = Rollup(check, start, start)
        setattr(rollup, f"{state}_s", (stop - start).total_seconds())
        yield rollup
        start = stop


def round_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Drop the digits of a mean that only cost storage."""
    return {
        name: round(value) if abs(value) >= 1e6 else float(f"{value:.7g}") for name, value in metrics.items()
    }

"""Runs the detectors on the metrics of one check, and tracks how long each anomaly lasts."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ..checks.readings import MAX_MAGNITUDE, Reading
from .anomaly import Anomaly, AnomalyKind
from .detector import COOLDOWN_SAMPLES, AnomalyDetector
from .growth import GrowthDetector
from .units import get_unit

MAX_TRACKED_METRICS = 32
MIN_ACTIVE_READINGS = 3
"""A single spike stays active for the readings that confirm an incident."""


@dataclass(slots=True)
class MetricTracker:
    detector: AnomalyDetector = field(default_factory=AnomalyDetector)
    growth: GrowthDetector = field(default_factory=GrowthDetector)
    active: Anomaly | None = None
    active_readings: int = 0

    def observe_sample(
        self, metric: str, time: datetime, value: float, limit: float | None
    ) -> Anomaly | None:
        growth = self.growth.observe_sample(time, value, limit) if limit else None
        anomaly = self.detector.observe_sample(time, value, get_unit(metric).min_change)
        if not limit:
            self.growth.is_growing = False
        if growth or (anomaly and not self._is_growth_active(value)):
            self.active, self.active_readings = growth or anomaly, 0
        return growth or anomaly

    def expire_anomaly(self, value: float) -> None:
        """End the active anomaly once `value` is usual again, has become the new level, or stops growing."""
        if not (anomaly := self.active):
            return
        self.active_readings += 1
        if self._is_growth_active(value):
            return
        match anomaly.kind:
            case AnomalyKind.GROWTH:
                has_ended = True
            case AnomalyKind.VARIANCE:
                has_ended = False
            case _:
                has_ended = abs(value - anomaly.value) > anomaly.deviation / 2 > 0 and not (
                    value > anomaly.value > anomaly.usual_high or value < anomaly.value < anomaly.usual_low
                )
        if self.active_readings > (MIN_ACTIVE_READINGS if has_ended else COOLDOWN_SAMPLES):
            self.active = None

    def _is_growth_active(self, value: float) -> bool:
        if not self.active or self.active.kind is not AnomalyKind.GROWTH:
            return False
        # `value` is above the limit if that was reached, and there is then no forecast.
        return self.growth.is_growing or value >= self.active.usual_high


@dataclass(slots=True)
class CheckTracker:
    metrics: dict[str, MetricTracker] = field(default_factory=dict[str, MetricTracker])
    sampled_at_s: float = 0

    @property
    def active_anomalies(self) -> dict[str, Anomaly]:
        return {metric: tracker.active for metric, tracker in self.metrics.items() if tracker.active}

    def observe_reading(self, reading: Reading, time: datetime, interval: timedelta) -> dict[str, Anomaly]:
        """Return the anomalies that `reading` starts, by metric.

        The detectors skip a re-probe, so that they see evenly spaced samples.
        """
        anomalies: dict[str, Anomaly] = {}
        is_due = abs(time.timestamp() - self.sampled_at_s) >= interval.total_seconds() / 2
        # The comparison also excludes NaN and infinity, which the detectors' state cannot hold.
        values = {
            name: value
            for name, value in reading.metrics.items()
            if abs(value) < MAX_MAGNITUDE and not get_unit(name).is_clock
        }
        if is_due:
            self.sampled_at_s = time.timestamp()
            for metric, value in values.items():
                tracker = self._get_tracker(metric, values)
                if tracker and (
                    anomaly := tracker.observe_sample(metric, time, value, reading.get_limit(metric))
                ):
                    anomalies[metric] = anomaly
        for metric, tracker in self.metrics.items():
            if metric in values:
                tracker.expire_anomaly(values[metric])
            else:
                tracker.active = None
        return anomalies

    def _get_tracker(self, metric: str, current_metrics: dict[str, float]) -> MetricTracker | None:
        """Return the tracker of `metric`. At the limit, it replaces one whose metric has disappeared."""
        if metric not in self.metrics:
            if len(self.metrics) >= MAX_TRACKED_METRICS:
                if not (unused := self.metrics.keys() - current_metrics.keys()):
                    return None
                del self.metrics[min(unused, key=lambda name: self.metrics[name].detector.last_time_s)]
            self.metrics[metric] = MetricTracker()
        return self.metrics[metric]

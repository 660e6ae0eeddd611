"""The streaming anomaly detector, which needs no configuration and has bounded state.

It has one rule: a sample is anomalous if a signal derived from the metric leaves the range that the signal
has had over about two weeks, by more than that signal's margin. The signals are the rows of `_MARGINS`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import pairwise
from math import isfinite
from statistics import median_high
from typing import NamedTuple

from .anomaly import Anomaly, AnomalyKind
from .baselines import Floats, RangeEnvelope, SeasonalProfile, ValueClusters, create_floats

WARMUP_SAMPLES = 100
COOLDOWN_SAMPLES = 80
"""Further findings within this many samples belong to the same anomaly."""
SMOOTHING_SAMPLES, WINDOW_SAMPLES, LONG_WINDOW_SAMPLES = 4, 12, 36
MIN_BLOCK_SAMPLES, MIN_BLOCK_S = 288, 86_400
"""An envelope's block ends when it has both this many samples and this duration."""
MIN_GAP_S, MIN_GAP_INTERVALS = 6 * 3600, 50
"""After a gap that exceeds both, the samples before it no longer count as recent."""
MIN_RELATIVE_CHANGE = 0.02
"""A smaller change from the usual level is never reported, however constant the metric has been."""
CLUSTER_MARGIN = 0.06


class Signal(StrEnum):
    VALUE = "value"
    SMOOTHED = "smoothed"
    MEDIAN = "median"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    VARIABILITY = "variability"
    DAILY_RESIDUAL = "daily"
    WEEKLY_RESIDUAL = "weekly"


class _Rule(NamedTuple):
    margin: float
    """A fraction of the signal's range. A signal with more noise or less history needs a wider margin."""
    kind: AnomalyKind


_MARGINS = {
    Signal.VALUE: _Rule(0.03, AnomalyKind.SPIKE),
    Signal.SMOOTHED: _Rule(0.06, AnomalyKind.SPIKE),
    Signal.MEDIAN: _Rule(0.12, AnomalyKind.LEVEL_SHIFT),
    Signal.MINIMUM: _Rule(0.5, AnomalyKind.LEVEL_SHIFT),
    Signal.MAXIMUM: _Rule(0.03, AnomalyKind.LEVEL_SHIFT),
    Signal.VARIABILITY: _Rule(0.25, AnomalyKind.VARIANCE),
    Signal.DAILY_RESIDUAL: _Rule(0.12, AnomalyKind.DAILY_PATTERN),
    Signal.WEEKLY_RESIDUAL: _Rule(1.0, AnomalyKind.WEEKLY_PATTERN),
}


@dataclass(slots=True)
class AnomalyDetector:
    """The state for one metric. It is serialized as it is, so that it survives a restart."""

    sample_count: int = 0
    last_time_s: float = 0
    interval_s: float = 0
    block_start_s: float = 0
    block_start_count: int = 0
    cooldown_end: int = WARMUP_SAMPLES
    """The `sample_count` up to which nothing is reported."""
    smoothed: float = 0
    recent_values: Floats = field(default_factory=create_floats)
    recent_weekly_residuals: Floats = field(default_factory=create_floats)
    envelopes: dict[Signal, RangeEnvelope] = field(
        default_factory=lambda: {name: RangeEnvelope() for name in Signal}
    )
    clusters: ValueClusters = field(default_factory=ValueClusters)
    daily: SeasonalProfile = field(default_factory=lambda: SeasonalProfile.create_empty(1800, 48))
    weekly: SeasonalProfile = field(default_factory=lambda: SeasonalProfile.create_empty(3600, 7 * 24))

    def observe_sample(self, time: datetime, value: float, min_change: float = 0) -> Anomaly | None:
        """Learn from the sample, and return the anomaly that it starts, if any.

        `time` is in the user's time zone, which defines the daily pattern. A difference from the usual level
        that is below `min_change` is not reported.
        """
        if not isfinite(value):
            return None
        self._advance_clock(time.timestamp())
        previous_level, is_armed = self.smoothed, self.sample_count > self.cooldown_end
        usual = self.envelopes[Signal.VALUE].bounds if is_armed else (value, value)
        findings: list[Anomaly] = []
        for signal, signal_value in self._derive_signals(time, value):
            envelope, rule = self.envelopes[signal], _MARGINS[signal]
            bounds = envelope.bounds if is_armed and envelope.count else usual
            # A weekday's load on a weekend builds up over hours, and no other signal shows it.
            is_drifting = signal is Signal.WEEKLY_RESIDUAL and envelope.is_drifting_out(
                signal_value, rule.margin
            )
            if envelope.observe_value(signal_value) > rule.margin or is_drifting:
                findings.append(self._build_anomaly(time, signal, value, signal_value, bounds))
        if self.clusters.observe_value(value) > CLUSTER_MARGIN * (usual[1] - usual[0]):
            findings.append(Anomaly(time, AnomalyKind.UNSEEN_VALUE, value, *usual))
        threshold = max(min_change, MIN_RELATIVE_CHANGE * abs(previous_level))
        for anomaly in findings if is_armed else ():
            if anomaly.deviation >= threshold:
                self.cooldown_end = self.sample_count + COOLDOWN_SAMPLES
                return anomaly
        return None

    def _advance_clock(self, time_s: float) -> None:
        elapsed_s, self.last_time_s = time_s - self.last_time_s, time_s
        self.sample_count += 1
        if elapsed_s > max(MIN_GAP_S, MIN_GAP_INTERVALS * self.interval_s) and self.interval_s:
            del self.recent_values[:], self.recent_weekly_residuals[:]
        elif elapsed_s > 0 and self.sample_count > 1:
            self.interval_s += (elapsed_s - self.interval_s) / min(self.sample_count - 1, WINDOW_SAMPLES)
        is_full = self.sample_count - self.block_start_count >= MIN_BLOCK_SAMPLES
        if self.sample_count == 1 or (is_full and abs(time_s - self.block_start_s) >= MIN_BLOCK_S):
            self.block_start_s, self.block_start_count = time_s, self.sample_count
            for envelope in self.envelopes.values():
                envelope.start_block()

    def _derive_signals(self, time: datetime, value: float) -> Iterator[tuple[Signal, float]]:
        """Yield each signal that has enough history, in the order in which findings take precedence."""
        recent, weekly_residuals = self.recent_values, self.recent_weekly_residuals
        recent.append(value)
        del recent[:-LONG_WINDOW_SAMPLES]
        self.smoothed += (value - self.smoothed) / min(len(recent), SMOOTHING_SAMPLES)
        offset = time.utcoffset()
        local_time_s = self.last_time_s + (offset.total_seconds() if offset else 0)
        daily_residual = self.daily.observe_value(local_time_s, value)
        if (weekly_residual := self.weekly.observe_value(local_time_s, value)) is not None:
            weekly_residuals.append(weekly_residual)
            del weekly_residuals[:-WINDOW_SAMPLES]

        yield Signal.VALUE, value
        if len(recent) >= SMOOTHING_SAMPLES:
            yield Signal.SMOOTHED, self.smoothed
        if len(recent) >= WINDOW_SAMPLES:
            window = sorted(recent[-WINDOW_SAMPLES:])
            yield Signal.MEDIAN, window[WINDOW_SAMPLES // 2]
            yield Signal.MAXIMUM, window[-1]
        if len(recent) == LONG_WINDOW_SAMPLES:
            yield Signal.MINIMUM, min(recent)
            yield Signal.VARIABILITY, median_high([abs(after - before) for before, after in pairwise(recent)])
        if daily_residual is not None:
            yield Signal.DAILY_RESIDUAL, daily_residual
        if weekly_residual is not None and len(weekly_residuals) == WINDOW_SAMPLES:
            yield Signal.WEEKLY_RESIDUAL, median_high(weekly_residuals)

    def _build_anomaly(
        self, time: datetime, signal: Signal, value: float, signal_value: float, bounds: tuple[float, float]
    ) -> Anomaly:
        kind = _MARGINS[signal].kind
        profile = self.weekly if signal is Signal.WEEKLY_RESIDUAL else self.daily
        if signal in (Signal.DAILY_RESIDUAL, Signal.WEEKLY_RESIDUAL):
            return Anomaly(time, kind, value, *(profile.usual_range or bounds), is_seasonal=True)
        if signal is Signal.VARIABILITY:
            return Anomaly(time, kind, signal_value, *bounds)
        usual = profile.usual_range
        if usual and not usual[0] <= signal_value <= usual[1]:
            return Anomaly(time, kind, signal_value, *usual, is_seasonal=True)
        return Anomaly(time, kind, signal_value, *bounds)

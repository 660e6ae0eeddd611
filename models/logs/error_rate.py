"""Detects a sustained rate of errors in a log, for live checks and replays.

Errors are counted in buckets by the time of the probe, so a backlog is one burst. A bucket that ends without
an incident is added to the baseline, which identifies the patterns that have always been frequent.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from ..common.base import Model
from ..common.times import DAY, MINUTE, SECOND
from .levels import LogLevel
from .patterns import SURGE_FACTOR, PatternOccurrences

MIN_ERRORS_PER_MINUTE, MIN_ERROR_COUNT = 3, 10
MIN_BUCKET = 30 * SECOND
RECOVERY_BUCKETS = 2
MIN_ACTIVE_FRACTION = 0.5
"""A pattern that occurs in this fraction of all buckets is frequent."""
BASELINE_HALF_LIFE = 7 * DAY
MAX_RESUME_GAP = 10 * MINUTE
"""How much of the time before a start counts as observed. The rest may be downtime."""
MAX_PATTERNS = 100
_JITTER = 0.1
_MINOR_PATTERNS = ""
"""The key of the baseline for the sum of the patterns that are below `MIN_ERRORS_PER_MINUTE`."""


class ErrorBucket(Model):
    start: datetime
    counts: dict[str, int]
    """By pattern id."""


class PatternBaseline(NamedTuple):
    record_count: float = 0
    active_s: float = 0


class SustainedErrors(Model):
    error_count: int
    pattern_id: str
    """The most frequent pattern when the rate became sustained."""
    level: LogLevel
    headline: str
    """A record of that pattern, as one masked line."""

    @property
    def summary(self) -> str:
        return f"{self.error_count:,} errors, sustained: {self.headline}"


class ErrorRate(Model):
    started_at: datetime
    """When the check began to follow the log."""
    updated_at: datetime
    observed_s: float = 0
    """The time that `baselines` and `buckets` cover. It decays with `baselines`."""
    baselines: dict[str, PatternBaseline] = {}
    buckets: tuple[ErrorBucket, ...] = ()
    sustained: SustainedErrors | None = None

    @classmethod
    def start_at(cls, now: datetime) -> Self:
        return cls(started_at=now, updated_at=now)

    @property
    def is_active(self) -> bool:
        """Whether a probe without errors can change the state."""
        return bool(self.buckets or self.sustained)

    @property
    def pattern_ids(self) -> set[str]:
        return {key for bucket in self.buckets for key in bucket.counts}

    def resume_at(self, start: datetime) -> Self:
        """Return a copy for a process that has followed the log since `start`."""
        return self.model_copy(update={"updated_at": max(self.updated_at, start - MAX_RESUME_GAP)})

    def with_errors(
        self,
        by_pattern: Mapping[str, PatternOccurrences],
        muted_ids: Collection[str],
        interval: timedelta,
        now: datetime,
    ) -> Self:
        """Apply one probe's records, by pattern id. `interval` is the time between probes."""
        counts = {key: group.count for key, group in by_pattern.items() if group.is_alerting}
        width = max(interval, MIN_BUCKET)
        required_buckets = 3 if width <= MINUTE else 2
        window_start = now - (required_buckets - _JITTER) * width
        # After the clock steps back, a bucket may start in the future.
        recent = [bucket for bucket in self.buckets if window_start < bucket.start <= now]
        expired = [bucket for bucket in self.buckets if bucket not in recent]
        state = self if self.sustained else self._update_baselines(expired, width, now)
        if counts:
            is_open = recent and now - recent[-1].start < (1 - _JITTER) * width
            last = recent.pop() if is_open else ErrorBucket(start=now, counts={})
            merged = (Counter(last.counts) + Counter(counts)).most_common(MAX_PATTERNS)
            recent.append(ErrorBucket(start=last.start, counts=dict(merged)))

        totals = sum((Counter(bucket.counts) for bucket in recent), Counter[str]())
        unmuted = {key: count for key, count in totals.items() if key not in muted_ids}
        unusual = state._select_unusual(unmuted, recent, width)
        bucket_counts = [sum(bucket.counts.get(key, 0) for key in unusual) for bucket in recent]
        min_count = _get_busy_count(width)
        if sustained := self.sustained:
            recovery_start = now - (RECOVERY_BUCKETS - _JITTER) * width
            pairs = zip(recent, bucket_counts, strict=True)
            is_ongoing = (
                sum(count for bucket, count in pairs if bucket.start > recovery_start) >= min_count / 2
            )
            error_count = sustained.error_count + sum(counts.get(key, 0) for key in unusual)
            sustained = sustained.model_copy(update={"error_count": error_count}) if is_ongoing else None
            recent = recent if is_ongoing else []
        elif (
            len(recent) >= required_buckets
            and min(bucket_counts) >= min_count
            and sum(bucket_counts) >= MIN_ERROR_COUNT
            # Errors from the first bucket on may always have been there, and have no baseline yet.
            and not timedelta() <= recent[0].start - self.started_at <= (1 + _JITTER) * width
            and (top_id := max(counts.keys() & unusual, key=lambda key: (totals[key], key), default=None))
        ):
            sustained = SustainedErrors(
                error_count=sum(bucket_counts),
                pattern_id=top_id,
                level=by_pattern[top_id].level,
                headline=by_pattern[top_id].sample.headline,
            )
        return state.model_copy(update={"buckets": tuple(recent), "sustained": sustained, "updated_at": now})

    def _update_baselines(self, expired: list[ErrorBucket], width: timedelta, now: datetime) -> Self:
        elapsed = max(now - self.updated_at, timedelta())
        decay = 0.5 ** (elapsed / BASELINE_HALF_LIFE)
        observed_s = self.observed_s * decay + elapsed.total_seconds()
        baselines = {
            key: PatternBaseline(item.record_count * decay, item.active_s * decay)
            for key, item in self.baselines.items()
        }
        for bucket in expired:
            # A pattern that makes a bucket busy by itself has its own baseline.
            minor_count = sum(count for count in bucket.counts.values() if count < _get_busy_count(width))
            for key, count in [*bucket.counts.items(), (_MINOR_PATTERNS, minor_count)]:
                if count:
                    old = baselines.get(key, PatternBaseline())
                    baselines[key] = PatternBaseline(
                        old.record_count + count, old.active_s + width.total_seconds()
                    )
        kept = sorted(baselines.items(), key=lambda item: -item[1].active_s)[:MAX_PATTERNS]
        return self.model_copy(update={"observed_s": observed_s, "baselines": dict(kept)})

    def _select_unusual(
        self, totals: Mapping[str, int], recent: list[ErrorBucket], width: timedelta
    ) -> list[str]:
        """Return the patterns of `totals` that are not frequent, or whose rate has surged."""
        if not recent:
            return []
        # The baselines do not cover the recent buckets. During an incident they are frozen.
        window_s = len(recent) * width.total_seconds()
        baseline_s = max(self.observed_s - window_s, width.total_seconds())

        def is_usual(key: str, count: int) -> bool:
            baseline = self.baselines.get(key, PatternBaseline())
            return (
                baseline.record_count > 1
                and baseline.active_s >= MIN_ACTIVE_FRACTION * baseline_s
                and count / window_s < SURGE_FACTOR * baseline.record_count / baseline_s
            )

        unusual = {key: count for key, count in totals.items() if not is_usual(key, count)}
        busy = [key for key, count in unusual.items() if count >= len(recent) * _get_busy_count(width)]
        minor_count = sum(count for key, count in unusual.items() if key not in busy)
        return busy if is_usual(_MINOR_PATTERNS, minor_count) else list(unusual)


def format_sustained_cause(pattern_id: str) -> str:
    return f"sustained errors of the pattern {pattern_id}"


def _get_busy_count(width: timedelta) -> float:
    return MIN_ERRORS_PER_MINUTE * (width / MINUTE)

"""Log patterns, and the rules for notifying about their occurrences."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple, Self

from ..common.backoff import compute_backoff
from ..common.base import Model
from ..common.times import DAY, MINUTE
from .levels import LogLevel
from .stack_traces import TRACEBACK, RootCause
from .targets import Target

SURGE_FACTOR = 10
MIN_RECURRENCE_GAP, MAX_RECURRENCE_GAP = DAY, 4 * DAY
MAX_ACTIVE_TARGETS, ACTIVE_TARGET_DAYS = 20, 7
"""With more targets of one type in this many days, the type is high-cardinality in that pattern."""
MAX_SAMPLED_TARGETS = 2 * MAX_ACTIVE_TARGETS
"""A probe ignores a pattern's further targets of one type once it has more than this."""
MAX_STORED_TARGETS = 200


class NotifyReason(StrEnum):
    """Why occurrences of a pattern were or were not notified."""

    NEW = "new"
    RETURNED = "returned"
    SURGE = "surge"
    LEVEL_RAISED = "level_raised"
    NEW_TARGET = "new_target"
    LISTED = "listed"
    REPEAT = "repeat"
    WARNING = "warning"
    SYSTEM = "system"
    MUTED = "muted"
    FLOOD = "flood"

    @property
    def description(self) -> str:
        return _REASON_DESCRIPTIONS[self]


_REASON_DESCRIPTIONS = {
    NotifyReason.NEW: "notified: new pattern",
    NotifyReason.RETURNED: "notified again: recurred after a long gap",
    NotifyReason.SURGE: f"notified again: the rate increased {SURGE_FACTOR}-fold",
    NotifyReason.LEVEL_RAISED: "notified again: logged at a higher level",
    NotifyReason.NEW_TARGET: "notified again: a new host, service, device, route or job",
    NotifyReason.LISTED: "notified: in a list of patterns deferred by the rate limit",
    NotifyReason.REPEAT: "counted: already notified",
    NotifyReason.WARNING: "counted: warnings are reported in the digest",
    NotifyReason.SYSTEM: "counted: the system log alerts only on critical records",
    NotifyReason.MUTED: "counted: muted",
    NotifyReason.FLOOD: "deferred: rate limit reached by too many new patterns",
}


class RecordSample(NamedTuple):
    """The parts of a record that an alert needs. `quote` and `headline` are masked."""

    level: LogLevel
    quote: str
    headline: str
    line_number: int
    position: str


class AlertCandidate(NamedTuple):
    """A record that requires a notification, subject to the rate limit."""

    reason: NotifyReason
    sample: RecordSample
    targets: list[Target]
    """The targets that the notification covers."""


@dataclass(slots=True)
class PatternOccurrences:
    """All records of one pattern in one probe."""

    template: str
    is_alerting: bool
    sample: RecordSample
    """The first record at the highest level."""
    targets: dict[Target, RecordSample] = field(default_factory=dict[Target, RecordSample])
    """The first record at the highest level, for each target."""
    has_variant: bool = False
    """Whether a recent pattern differs only in a target's name, so that this one needs no diagnosis."""
    minute_counts: Counter[int] = field(default_factory=Counter[int])
    """The record count for each minute, by the log's timestamps."""

    @property
    def count(self) -> int:
        return self.minute_counts.total()

    @property
    def level(self) -> LogLevel:
        return self.sample.level

    def add_sample(self, sample: RecordSample, targets: Iterable[Target]) -> None:
        if sample.level > self.level:
            self.sample = sample
        for target in targets:
            if target not in self.targets or sample.level > self.targets[target].level:
                self.targets[target] = sample

    def list_unsampled(self, targets: Iterable[Target], level: LogLevel) -> list[Target]:
        """Return the `targets` without a sample at `level`, unless their type has too many to track."""
        return [
            target
            for target in targets
            if (
                level > self.targets[target].level
                if target in self.targets
                else sum(other.type is target.type for other in self.targets) <= MAX_SAMPLED_TARGETS
            )
        ]


class NotifiedScope(Model):
    """The level and the targets that a pattern's notifications have covered."""

    level: LogLevel = LogLevel.QUIET
    targets: dict[str, tuple[LogLevel, int]] = {}
    """The level and the ordinal of the day last seen, by `Target.key`, least recently seen first."""
    learning_until: datetime | None = None
    """Until this time, new targets are added without a notification."""

    def get_level(self, target: Target) -> LogLevel:
        return self.targets.get(target.key, (LogLevel.QUIET, 0))[0]

    def count_active_targets(self, now: datetime) -> Counter[str]:
        """Return the number of recently seen targets, by type."""
        first_day = now.toordinal() - ACTIVE_TARGET_DAYS
        return Counter(key.partition("/")[0] for key, (_, day) in self.targets.items() if day >= first_day)

    def with_targets(self, levels: Mapping[str, LogLevel], now: datetime) -> Self:
        """Return a copy in which the targets in `levels`, by key, are the most recently seen."""
        if not levels:
            return self
        targets = dict(self.targets)
        for key, level in levels.items():
            targets[key] = max(level, targets.pop(key, (level, 0))[0]), now.toordinal()
        while len(targets) > MAX_STORED_TARGETS:
            # Evict from the largest type, so that a high-cardinality type does not displace the others.
            ((largest_type, _),) = Counter(key.partition("/")[0] for key in targets).most_common(1)
            del targets[next(key for key in targets if key.startswith(largest_type))]
        return self.model_copy(update={"targets": targets})


class LogPattern(Model):
    id: str
    template: str
    sample: str
    """The last notified record, or else the first. Masked."""
    position: str = ""
    """The position of `sample` in its log."""
    level: LogLevel
    system: bool = False
    count: int = 0
    first_seen: datetime
    last_seen: datetime
    reason: NotifyReason = NotifyReason.NEW
    """The decision for the latest occurrence."""
    muted: bool = False
    notified_at: datetime | None = None
    notified_rate: int = 0
    """Records per minute at the last notification."""
    notified_scope: NotifiedScope = NotifiedScope()
    """Empty until the first notification, and in a pattern that was stored before targets were tracked."""
    recurrence_count: int = 0
    minute: int = 0
    """The latest minute by the log's timestamps, so that a backlog is not mistaken for a surge."""
    minute_count: int = 0

    @property
    def headline(self) -> str:
        """The first line of `sample`, or its exception if that line only starts a traceback."""
        lines = self.sample.split("\n")
        return (TRACEBACK in lines[0] and RootCause(lines).cause) or lines[0]

    def get_peak_rate(self, occurrences: PatternOccurrences, now: datetime) -> int:
        """Return the record count of the busiest minute, including records from earlier probes."""
        return max(self._count_in_minute(occurrences, minute, now) for minute in occurrences.minute_counts)

    def get_gap(self, occurrences: PatternOccurrences, now: datetime) -> timedelta:
        """Return how long the pattern was absent, excluding the time that a backlog covers."""
        minutes = occurrences.minute_counts
        return now - self.last_seen - (max(minutes) - min(minutes)) * MINUTE

    def get_suppress_reason(self, occurrences: PatternOccurrences) -> NotifyReason | None:
        """Return why `occurrences` are only counted, or None if they may be notified."""
        if self.muted:
            return NotifyReason.MUTED
        if occurrences.is_alerting:
            return None
        is_system_error = self.system and occurrences.level >= LogLevel.ERROR
        return NotifyReason.SYSTEM if is_system_error else NotifyReason.WARNING

    def list_candidates(self, occurrences: PatternOccurrences, now: datetime) -> list[AlertCandidate]:
        """Return a candidate for the pattern if one is due, and one for each record with a new target."""
        candidates: dict[RecordSample, AlertCandidate] = {}
        if reason := self._decide_notification(occurrences, now):
            candidates[occurrences.sample] = AlertCandidate(reason, occurrences.sample, [])
        scope = self.notified_scope
        if scope.learning_until and now < scope.learning_until:
            return list(candidates.values())
        active_counts = scope.count_active_targets(now)
        new_counts = Counter(target.type for target in occurrences.targets if not scope.get_level(target))
        for target, sample in occurrences.targets.items():
            known_level, active_count = scope.get_level(target), active_counts[target.type]
            if sample.level <= known_level or active_count >= MAX_ACTIVE_TARGETS:
                continue
            # The probe in which a type becomes high-cardinality notifies about it once.
            if candidates and active_count + new_counts[target.type] > MAX_ACTIVE_TARGETS:
                continue
            reason = NotifyReason.LEVEL_RAISED if known_level else NotifyReason.NEW_TARGET
            candidates.setdefault(sample, AlertCandidate(reason, sample, [])).targets.append(target)
        return list(candidates.values())

    def with_occurrences(self, occurrences: PatternOccurrences, reason: NotifyReason, now: datetime) -> Self:
        minute = max(occurrences.minute_counts)
        changes: dict[str, object] = {
            "count": self.count + occurrences.count,
            "level": max(self.level, occurrences.level),
            "last_seen": now,
            "reason": reason,
            "minute": minute,
            "minute_count": self._count_in_minute(occurrences, minute, now),
        }
        if self._is_recently_notified(now):
            changes["notified_rate"] = max(self.notified_rate, self.get_peak_rate(occurrences, now))
        return self.model_copy(update=changes)

    def with_targets(self, levels: Mapping[str, LogLevel], now: datetime) -> Self:
        return self.model_copy(update={"notified_scope": self.notified_scope.with_targets(levels, now)})

    def with_notification(self, reason: NotifyReason, level: LogLevel, rate: int, now: datetime) -> Self:
        """Return a copy that records a notification at `level`, with `rate` records per minute."""
        has_returned = reason is NotifyReason.RETURNED
        if not has_returned:
            level, rate = max(level, self.notified_scope.level), max(rate, self.notified_rate)
        changes = {
            "notified_at": now,
            "notified_rate": rate,
            "notified_scope": self.notified_scope.model_copy(update={"level": level}),
            "recurrence_count": self.recurrence_count + has_returned,
        }
        return self.model_copy(update=changes)

    def _decide_notification(self, occurrences: PatternOccurrences, now: datetime) -> NotifyReason | None:
        if self.notified_at is None:
            return NotifyReason.NEW
        required_gap = compute_backoff(self.recurrence_count, MIN_RECURRENCE_GAP, MAX_RECURRENCE_GAP)
        if self.get_gap(occurrences, now) >= required_gap:
            return NotifyReason.RETURNED
        if occurrences.level > self.notified_scope.level:
            return NotifyReason.LEVEL_RAISED
        rate = self.get_peak_rate(occurrences, now)
        if self._is_recently_notified(now):  # that minute is still accumulating, so count only this probe
            rate = max(occurrences.minute_counts.values())
        return NotifyReason.SURGE if rate >= SURGE_FACTOR * self.notified_rate else None

    def _is_recently_notified(self, now: datetime) -> bool:
        return self.notified_at is not None and now - self.notified_at < MINUTE

    def _count_in_minute(self, occurrences: PatternOccurrences, minute: int, now: datetime) -> int:
        is_same_minute = minute == self.minute and now - self.last_seen < MINUTE
        return occurrences.minute_counts[minute] + (self.minute_count if is_same_minute else 0)


class PatternRepeatCount(Model):
    """How often a pattern occurred without a notification, for a digest."""

    check: str
    pattern: LogPattern
    count: int

"""Decides which of one probe's records raise alerts, for live checks and replays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ..alerts.alert import Alert
from ..checks.readings import Status
from ..common.text import format_count
from ..common.times import format_duration
from ..incidents.incident import Transition
from .carry_over import restore_scope
from .headlines import format_alert_headline
from .levels import LogLevel
from .patterns import AlertCandidate, LogPattern, NotifyReason, PatternOccurrences
from .rate_limit import (
    ALERT_COST,
    CRITICAL_RESERVE,
    DIAGNOSIS_THRESHOLD,
    MESSAGE_COST,
    LogRateLimit,
    PendingAlert,
    SuppressedRecords,
)

MAX_ALERTS = 50


@dataclass
class LogEvaluation:
    rate_limit: LogRateLimit
    patterns: dict[str, LogPattern] = field(default_factory=dict[str, LogPattern])
    """The changed patterns, by id."""
    alerts: list[Alert] = field(default_factory=list[Alert])
    line_numbers: list[list[int]] = field(default_factory=list[list[int]])
    """The line numbers of the records that each alert quotes."""
    unsent_counts: Counter[str] = field(default_factory=Counter[str])
    """The number of records counted without an alert of their own, by pattern id."""


@dataclass(frozen=True)
class LogEvaluator:
    check: str
    severity: Status | None = None
    system: bool = False

    def evaluate_batch(
        self,
        by_pattern: Mapping[str, PatternOccurrences],
        known_patterns: Mapping[str, LogPattern],
        rate_limit: LogRateLimit,
        now: datetime,
    ) -> LogEvaluation:
        """Evaluate `by_pattern`. `known_patterns` must also cover `rate_limit.deferred_pattern_ids`."""
        evaluation = LogEvaluation(rate_limit)
        candidates: list[tuple[LogPattern, AlertCandidate]] = []
        for pattern_id, occurrences in by_pattern.items():
            pattern = known_patterns.get(pattern_id) or self._create_pattern(pattern_id, occurrences, now)
            pattern = restore_scope(pattern, now)
            candidates += [
                (pattern, item) for item in self._count_records(evaluation, pattern, occurrences, now)
            ]
        candidates.sort(key=lambda item: -item[1].sample.level)
        self._apply_rate_limit(evaluation, candidates, by_pattern, now)

        if evaluation.alerts or evaluation.rate_limit.is_list_due(now):
            uses_list_token = not evaluation.alerts and not rate_limit.can_notify(now)
            self._list_deferred(evaluation, known_patterns, now)
            if evaluation.alerts:
                cost = 0 if uses_list_token else MESSAGE_COST + ALERT_COST * len(evaluation.alerts)
                evaluation.rate_limit = evaluation.rate_limit.with_charge(cost, uses_list_token, now)
        evaluation.unsent_counts = +evaluation.unsent_counts
        return evaluation

    def get_severity(self, level: LogLevel) -> Status:
        return self.severity or (Status.CRITICAL if level is LogLevel.CRITICAL else Status.ERROR)

    def _create_pattern(self, pattern_id: str, occurrences: PatternOccurrences, now: datetime) -> LogPattern:
        return LogPattern(
            id=pattern_id,
            template=occurrences.template,
            sample=occurrences.sample.quote,
            position=occurrences.sample.position,
            level=occurrences.level,
            system=self.system,
            first_seen=now,
            last_seen=now,
        )

    def _count_records(
        self, evaluation: LogEvaluation, pattern: LogPattern, occurrences: PatternOccurrences, now: datetime
    ) -> list[AlertCandidate]:
        """Add `occurrences` to `evaluation` as unsent, and return those that require a notification."""
        reason = pattern.get_suppress_reason(occurrences)
        if not reason and self.severity is Status.WARN:
            reason = NotifyReason.WARNING
        candidates = [] if reason else pattern.list_candidates(occurrences, now)
        updated = pattern.with_occurrences(
            occurrences, reason or (NotifyReason.FLOOD if candidates else NotifyReason.REPEAT), now
        )
        if not reason:
            # A candidate's targets are added only once it is notified.
            pending = {target for candidate in candidates for target in candidate.targets}
            seen = {
                target.key: sample.level
                for target, sample in occurrences.targets.items()
                if target not in pending
            }
            updated = updated.with_targets(seen, now)
        evaluation.patterns[pattern.id] = updated
        evaluation.unsent_counts[pattern.id] = occurrences.count
        return candidates

    def _apply_rate_limit(
        self,
        evaluation: LogEvaluation,
        candidates: Sequence[tuple[LogPattern, AlertCandidate]],
        by_pattern: Mapping[str, PatternOccurrences],
        now: datetime,
    ) -> None:
        """Add an alert to `evaluation` for each candidate that the tokens cover, and defer the others."""
        tokens = evaluation.rate_limit.get_tokens(now)
        sent: list[PendingAlert] = []
        deferred: list[PendingAlert] = []
        for pattern, candidate in candidates:
            occurrences, sample = by_pattern[pattern.id], candidate.sample
            entry = PendingAlert(
                pattern_id=pattern.id,
                reason=candidate.reason,
                level=sample.level,
                headline=sample.headline,
                line_number=sample.line_number,
                rate=pattern.get_peak_rate(occurrences, now),
                target_keys=tuple(target.key for target in candidate.targets),
            )
            reserve = 0 if sample.level is LogLevel.CRITICAL else CRITICAL_RESERVE
            if tokens - MESSAGE_COST - ALERT_COST * (len(sent) + 1) < reserve or len(sent) >= MAX_ALERTS:
                deferred.append(entry)
                continue
            sent.append(entry)
            evaluation.unsent_counts[pattern.id] -= 1
            record_number = pattern.count + occurrences.count - evaluation.unsent_counts[pattern.id] - 1
            can_diagnose = tokens > DIAGNOSIS_THRESHOLD and not occurrences.has_variant
            evaluation.alerts.append(
                Alert(
                    key=f"log/{self.check}/{pattern.id}/{pattern.first_seen:%Y%m%dT%H%M%S}/{record_number}",
                    check=self.check,
                    transition=Transition(candidate.reason.value),
                    severity=self.get_severity(sample.level),
                    summary=_format_summary(pattern, occurrences, candidate, now),
                    headline=format_alert_headline(self.check, sample.quote, occurrences.count),
                    record_count=occurrences.count,
                    quote=sample.quote,
                    raised_at=now,
                    part=pattern.id,
                    cause=pattern.id,
                    needs_diagnosis=can_diagnose and candidate.reason is NotifyReason.NEW,
                )
            )
            evaluation.line_numbers.append([sample.line_number])
            changes = {"reason": candidate.reason, "sample": sample.quote, "position": sample.position}
            evaluation.patterns[pattern.id] = _mark_notified(
                evaluation.patterns[pattern.id], entry, changes, now
            )

        if deferred or (sent and evaluation.rate_limit.suppressed):
            record_count = sum(
                evaluation.unsent_counts[key] for key in {item.pattern_id for item in deferred}
            )
            suppressed = evaluation.rate_limit.suppressed or SuppressedRecords()
            suppressed = suppressed.without_alerts(sent).with_alerts(deferred, record_count, now)
            evaluation.rate_limit = evaluation.rate_limit.model_copy(update={"suppressed": suppressed})

    def _list_deferred(
        self, evaluation: LogEvaluation, known_patterns: Mapping[str, LogPattern], now: datetime
    ) -> None:
        """Move the deferred alerts of unmuted patterns into one alert that has a line for each."""
        if not (suppressed := evaluation.rate_limit.suppressed):
            return
        evaluation.rate_limit = evaluation.rate_limit.model_copy(update={"suppressed": None})
        listed: list[PendingAlert] = []
        for entry in sorted(suppressed.alerts, key=lambda entry: -entry.level):
            if pattern := evaluation.patterns.get(entry.pattern_id) or known_patterns.get(entry.pattern_id):
                if pattern.muted:
                    continue
                changes = {"reason": NotifyReason.LISTED}
                evaluation.patterns[pattern.id] = _mark_notified(
                    restore_scope(pattern, now), entry, changes, now
                )
            listed.append(entry)
        if not listed:
            return
        summary = (
            f"Too many errors to report individually: {format_count(suppressed.record_count, 'more record')}"
        )
        evaluation.alerts.append(
            Alert(
                key=f"log/{self.check}/flood/{listed[0].pattern_id}/{now.isoformat()}",
                check=self.check,
                transition=Transition.DEFERRED,
                severity=self.get_severity(listed[0].level),
                summary=f"{summary}, such as" if suppressed.is_truncated else summary,
                quote="\n".join(entry.headline for entry in listed),
                raised_at=now,
            )
        )
        evaluation.line_numbers.append([entry.line_number for entry in listed])


def _mark_notified(
    pattern: LogPattern, entry: PendingAlert, changes: Mapping[str, object], now: datetime
) -> LogPattern:
    pattern = pattern.with_notification(entry.reason, entry.level, entry.rate, now)
    return pattern.with_targets(dict.fromkeys(entry.target_keys, entry.level), now).model_copy(update=changes)


def _format_summary(
    pattern: LogPattern, occurrences: PatternOccurrences, candidate: AlertCandidate, now: datetime
) -> str:
    count_suffix = f", {occurrences.count:,} times" if occurrences.count > 1 else ""
    match candidate.reason:
        case NotifyReason.NEW:
            return f"New error pattern{count_suffix}"
        case NotifyReason.RETURNED:
            return f"Error recurred after {format_duration(pattern.get_gap(occurrences, now))}{count_suffix}"
        case NotifyReason.LEVEL_RAISED:
            return f"Error level rose to {candidate.sample.level.name.lower()}"
        case NotifyReason.NEW_TARGET:
            return f"Same error for another {candidate.targets[0].type}"
        case _:
            rate = pattern.get_peak_rate(occurrences, now)
            return f"Error rate surged to {rate:,} per minute, from {pattern.notified_rate:,}"

"""Finds the new, recurring, surging and unusual patterns in a log's tail and among its stored patterns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo

from ..common.masking import mask_json_text
from ..common.text import format_count
from ..common.times import DAY, HOUR, MINUTE, SECOND
from ..logs.access import find_request
from ..logs.assembler import LogRules, RecordAssembler
from ..logs.headlines import strip_leading_fields
from ..logs.levels import LogLevel
from ..logs.lines import LogLine, parse_line
from ..logs.normalization import WILDCARD, compute_pattern_id, normalize_record
from ..logs.patterns import LogPattern
from ..logs.records import LogRecord, decode_line
from ..logs.stack_traces import DETAIL, RootCause
from ..logs.targets import TargetType, extract_targets
from ..logs.timestamps import parse_timestamp
from .candidates import Candidate, CandidateKind
from .findings import Finding
from .magnitudes import SYMPTOM_MAGNITUDE, estimate_line_magnitude
from .window import FailureWindow

_SURGE_FACTOR, _BASELINE_SLICES, _MIN_BASELINE_LINES, _MAX_RARE_COUNT = 5, 6, 20, 2
_UNTIMED_RECENT_LINES = 10
_BACKGROUND_WEIGHT = 0.1
_PATH_TARGETS = (TargetType.ROUTE, TargetType.ENDPOINT)
_CRITICAL_NAME = re.compile(r"\b(?:fatal|panic|crit(?:ical)?|emerg|alert)\b", re.IGNORECASE)
_QUOTED_NAME = re.compile(r"""["'`]([A-Za-z_][A-Za-z_.]{1,60})["'`]""")


@dataclass(frozen=True)
class LogTail:
    lines: Sequence[bytes]
    """In UTF-8."""
    modified_at: datetime | None = None


@dataclass
class _TailPattern:
    record: LogRecord
    """The latest occurrence."""
    recent_times: list[datetime] = field(default_factory=list[datetime])
    baseline_times: list[datetime] = field(default_factory=list[datetime])


@dataclass(frozen=True)
class LogAnalyzer:
    check: str
    rules: LogRules
    window: FailureWindow
    zone: tzinfo
    stored_patterns: Sequence[LogPattern]
    is_only_failure: bool = False
    """Whether this log's alert is the only failure that is being explained."""

    def list_findings(self, tails: Sequence[LogTail]) -> list[Finding]:
        """Return the findings of `tails`, and of the stored patterns that `tails` do not contain."""
        findings: list[Finding] = []
        covered_ids: set[str] = set()
        for tail in tails:
            patterns, baseline_start, baseline_count = self._group_records(tail)
            for template, pattern in patterns.items():
                stored = self._find_stored(template, pattern.record) if pattern.record.level else None
                if stored:
                    covered_ids.add(stored.id)
                if pattern.recent_times and not (stored and stored.muted):
                    findings += self._convert_tail(template, pattern, stored, baseline_start, baseline_count)
        for stored in self.stored_patterns:
            # System log records that are only counted must not reach the LLM.
            is_private = stored.system and not stored.notified_at
            is_recent = stored.last_seen >= self.window.logs_since
            if is_recent and not (stored.muted or is_private or stored.id in covered_ids):
                findings.append(self._convert_stored(stored))
        return findings

    def _group_records(self, tail: LogTail) -> tuple[dict[str, _TailPattern], datetime, int]:
        """Return the patterns by template, and the start time and record count of the baseline."""
        # The tail is masked as a whole, because a private key spans lines.
        masked_text = mask_json_text("\n".join(map(decode_line, tail.lines)))
        raw_lines = re.split(r"\r\n?|\n", masked_text)
        assembler = RecordAssembler(self.rules)
        records = [*assembler.process_block("\n".join(raw_lines).encode()), assembler.close_record()]
        records_by_line = {record.line_number: record for record in records if record}
        entries: list[tuple[LogRecord, datetime | None]] = []
        time, continuation_end = None, 0
        for number, text in enumerate(raw_lines, 1):
            record = records_by_line.get(number)
            if not record and number <= continuation_end:
                continue
            line = record.head if record else parse_line(text)
            time = self._parse_time(line.timestamp or line.text) or time
            if record:
                continuation_end = number + record.continuation_count
            elif (
                line.level
                or line.body[:1].isspace()
                or any(rule.search(line.text) for rule in self.rules.ignore)
            ):
                continue
            entries.append((record or LogRecord(line, number, 0, LogLevel.QUIET, False), time))

        since, offset = self.window.logs_since, _estimate_zone_offset(time, tail.modified_at)
        patterns: dict[str, _TailPattern] = {}
        baseline_start, baseline_count = since, 0
        for index, (record, logged_at) in enumerate(entries):
            if logged_at:
                record_time = min(logged_at + offset, self.window.now)
            elif time or record.level:
                continue  # without a timestamp, only the stored pattern tells when an error occurred
            elif tail.modified_at and index >= len(entries) - _UNTIMED_RECENT_LINES:
                record_time = min(tail.modified_at, self.window.now)
            else:
                record_time = since - HOUR
            if record_time < since:
                baseline_start, baseline_count = min(baseline_start, record_time), baseline_count + 1
            if not record.level and not _is_prose(record):
                continue
            pattern = patterns.setdefault(normalize_record(record), _TailPattern(record))
            pattern.record = record
            (pattern.baseline_times if record_time < since else pattern.recent_times).append(record_time)
        return patterns, baseline_start, baseline_count

    def _parse_time(self, text: str) -> datetime | None:
        time = parse_timestamp(text, self.window.now - 22 * HOUR, self.zone)
        return time if time and self.window.now - 365 * DAY < time < self.window.now + DAY else None

    def _find_stored(self, template: str, record: LogRecord) -> LogPattern | None:
        pattern_id, words = compute_pattern_id(template, record.is_alerting), template.split()
        exact = next((stored for stored in self.stored_patterns if stored.id == pattern_id), None)
        return exact or next((item for item in self.stored_patterns if _is_generalization(item, words)), None)

    def _convert_tail(
        self,
        template: str,
        pattern: _TailPattern,
        stored: LogPattern | None,
        baseline_start: datetime,
        baseline_count: int,
    ) -> Iterator[Finding]:
        record, times, since = pattern.record, pattern.recent_times, self.window.logs_since
        message = _format_summary(record)
        magnitude = estimate_line_magnitude(_get_message(record), record.level)
        baseline_span = max(since - baseline_start, SECOND)
        slices = {
            int(_BASELINE_SLICES * ((time - baseline_start) / baseline_span))
            for time in pattern.baseline_times
        }
        is_steady = len(slices) > _BASELINE_SLICES / 2
        is_surging = is_steady and _has_surge(times, len(pattern.baseline_times), baseline_span)
        if not record.level:
            is_rare = baseline_count >= _MIN_BASELINE_LINES and len(pattern.baseline_times) <= _MAX_RARE_COUNT
            if is_steady or not (is_rare or magnitude > SYMPTOM_MAGNITUDE):
                return
            label = "unusual"
        elif is_steady and not is_surging:
            label, magnitude = "at its usual rate", magnitude * _BACKGROUND_WEIGHT
        else:
            is_known = pattern.baseline_times or (stored and stored.first_seen < since)
            label = "surging" if is_surging else "recurring" if is_known else "new"
        # A busy log's tail has only the latest records, whereas a stored pattern has counted all of them.
        stored_count = stored.count if stored and stored.template == template and label == "new" else 0
        # The route of the latest occurrence depends on the traffic, and not on the fault.
        names = {target.key for target in extract_targets(record) if target.type not in _PATH_TARGETS}
        names.update(_QUOTED_NAME.findall(message))
        is_status_line = record.head.message.startswith("HTTP ") and not record.root_cause.cause
        candidate = Candidate(
            kind=CandidateKind.LOG_ERROR if record.level >= LogLevel.ERROR else CandidateKind.UNUSUAL_LINE,
            checks=(self.check,),
            time=min(times),
            summary=message,
            detail=record.format_quote() if record.continuation_count else "",
            note=_format_note(label, max(len(times), stored_count)),
            identity=template if is_status_line else " ".join([template, *sorted(names)]),
            magnitude=magnitude,
            is_failure_itself=record.is_alerting and self._is_alerted(stored),
        )
        yield Finding(candidate, self.check, max(times))

    def _convert_stored(self, stored: LogPattern) -> Finding:
        first_line, *other_lines = stored.sample.split("\n")
        record = LogRecord(
            parse_line(first_line), 1, 0, stored.level, True, root_cause=RootCause(stored.sample.split("\n"))
        )
        magnitude = estimate_line_magnitude(_get_message(record), stored.level)
        is_new = stored.first_seen >= self.window.logs_since
        usual_rate = (stored.count - stored.minute_count) / max(
            (stored.last_seen - stored.first_seen) / MINUTE, 1
        )
        label = "new" if is_new else "recurring"
        if not is_new and usual_rate >= 0.5 and stored.count - stored.minute_count >= _MIN_BASELINE_LINES:
            is_surging = stored.minute_count >= _SURGE_FACTOR * max(usual_rate, 1)
            label = "surging" if is_surging else "at its usual rate"
            magnitude *= 1 if is_surging else _BACKGROUND_WEIGHT
        count = stored.count if is_new else stored.minute_count
        is_error = stored.level >= LogLevel.ERROR
        candidate = Candidate(
            kind=CandidateKind.LOG_ERROR if is_error else CandidateKind.UNUSUAL_LINE,
            checks=(self.check,),
            time=stored.first_seen if is_new else stored.last_seen,
            summary=_format_summary(record),
            detail=stored.sample if other_lines else "",
            note=_format_note(label, count),
            identity=stored.template,
            magnitude=magnitude,
            is_failure_itself=is_error and self._is_alerted(stored),
        )
        return Finding(candidate, self.check, stored.last_seen)

    def _is_alerted(self, stored: LogPattern | None) -> bool:
        notified_at = stored and stored.notified_at
        return self.is_only_failure and (not notified_at or notified_at >= self.window.logs_since)


def _format_note(label: str, count: int) -> str:
    return f"{label}, {format_count(count, 'time')}" if count > 1 else label


def _has_surge(times: Sequence[datetime], baseline_count: int, baseline_span: timedelta) -> bool:
    """Return whether the last 30 seconds of `times` have several times the rate of the baseline."""
    span, last_time = 30 * SECOND, max(times)
    count = sum(time > last_time - span for time in times)
    return count >= _SURGE_FACTOR * max(baseline_count * (span / baseline_span), 1)


def _is_prose(record: LogRecord) -> bool:
    """Return whether a quiet line may describe an event, unlike a request or the detail of an error."""
    line = record.head
    return " " in line.message.strip() and not find_request(line.body) and not DETAIL.search(line.body)


def _is_generalization(stored: LogPattern, words: Sequence[str]) -> bool:
    """Return whether the template of `stored` equals `words`, except for learned wildcards."""
    stored_words = stored.template.split()
    return len(stored_words) == len(words) and all(
        stored_word in (word, WILDCARD) for stored_word, word in zip(stored_words, words, strict=True)
    )


def _estimate_zone_offset(last_logged_at: datetime | None, modified_at: datetime | None) -> timedelta:
    """Return the correction for a log whose timestamps are in another time zone than the configured one."""
    if not (last_logged_at and modified_at):
        return timedelta()
    difference = modified_at - last_logged_at
    offset = round(difference / (15 * MINUTE)) * 15 * MINUTE
    return offset if abs(difference - offset) < 3 * SECOND and abs(offset) < DAY else timedelta()


def _get_message(record: LogRecord) -> str:
    """Return the text that the magnitude depends on. A client chooses the path, so it is omitted."""
    is_request = record.head.message.startswith("HTTP ") and not record.root_cause.cause
    return record.head.message if is_request else _format_summary(record)


def _format_summary(record: LogRecord) -> str:
    """Return the exception of `record`, or else its message without the timestamp."""
    line = record.head
    if record.root_cause.cause:
        return record.root_cause.cause
    if line.message.startswith("HTTP ") and (request := find_request(line.body)):
        return request[0]
    return _strip_header(line)


def _strip_header(line: LogLine) -> str:
    """Return the message of `line`, after the name of a critical level."""
    prefix = line.body.removesuffix(line.message) if line.body.endswith(line.message) else ""
    level_name = _CRITICAL_NAME.search(prefix)
    message = strip_leading_fields(line.message)
    return f"{level_name[0]}: {message}" if level_name else message

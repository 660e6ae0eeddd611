"""Replays a log through the live rules, one batch per minute of the log's timestamps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from itertools import chain
from pathlib import Path

from ...models.alerts.alert import Alert
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.times import DAY, MINUTE, SECOND
from ...models.incidents.incident import Transition
from ...models.logs.assembler import LogRules, RecordAssembler
from ...models.logs.batch import RecordBatch
from ...models.logs.error_rate import ErrorRate
from ...models.logs.evaluation import LogEvaluator
from ...models.logs.normalization import TemplateMiner
from ...models.logs.patterns import LogPattern, PatternOccurrences
from ...models.logs.rate_limit import LogRateLimit
from ...models.logs.records import LogRecord, parse_line_time
from .streams import READ_ERRORS, format_read_error, iter_blocks, open_log

_SAMPLED_LINES = 500
_MAX_CLOCK_SKEW = 5 * MINUTE


@dataclass
class ReplayMessage:
    """The alerts that one notification would contain."""

    time: datetime
    alerts: list[Alert] = field(default_factory=list[Alert])
    line_numbers: list[list[int]] = field(default_factory=list[list[int]])
    """The line numbers of the records that each alert quotes."""

    @property
    def needs_diagnosis(self) -> bool:
        return any(alert.needs_diagnosis for alert in self.alerts)


class LogReplay:
    """Iterate over `iter_messages()`; the totals are final once it is exhausted."""

    def __init__(
        self,
        path: Path,
        rules: LogRules,
        evaluator: LogEvaluator,
        zone: tzinfo,
        now: datetime,
        *,
        alert_on_rate: bool = True,
    ) -> None:
        self._path, self._evaluator, self._zone = path, evaluator, zone
        self._assembler = RecordAssembler(rules)
        self._miner, self._rate_limit = TemplateMiner(), LogRateLimit()
        # A pattern that was neither notified nor deferred is evaluated like an unknown one and is not kept.
        self._patterns: dict[str, LogPattern] = {}
        self._start = now
        self._alert_on_rate = alert_on_rate and evaluator.severity is not Status.WARN
        self._error_rate: ErrorRate | None = None
        self._diagnosed_ids: set[str] = set()
        """The patterns whose sustained rate has a diagnosis to reuse."""
        self.has_timestamps = True
        self.error_count = self.warning_count = 0

    @property
    def line_count(self) -> int:
        return self._assembler.line_count

    @property
    def pattern_count(self) -> int:
        return sum(pattern.notified_at is not None for pattern in self._patterns.values())

    def iter_messages(self) -> Iterator[ReplayMessage]:
        batch, message, minute = RecordBatch(), None, None
        for record, time in self._iter_timed_records():
            if minute is None or not minute - _MAX_CLOCK_SKEW <= time < minute + MINUTE:
                minute = time.replace(second=0, microsecond=0)
                # The replay clock is monotonic, even if the log's timestamps are not.
                due = max(minute, message.time if message else minute) + MINUTE
                if message:
                    yield from self._flush_minute(batch, message, due)
                batch, message = RecordBatch(), ReplayMessage(due)
            elif batch.is_full and message:
                self._evaluate_batch(batch, message)
                batch = RecordBatch()
            batch.add_record(record, time)
        if message:
            # The end of the file is no evidence that a sustained rate has ended.
            yield from self._flush_minute(batch, message, message.time + DAY, is_last=True)

    def _flush_minute(
        self, batch: RecordBatch, message: ReplayMessage, end: datetime, *, is_last: bool = False
    ) -> Iterator[ReplayMessage]:
        """Yield this minute's message, then any flood or recovery alert that becomes due before `end`."""
        while True:
            self._evaluate_batch(batch, message)
            if message.alerts:
                yield message
            batch, message = RecordBatch(), ReplayMessage(message.time + MINUTE)
            self._alert_on_rate &= not is_last
            is_sustained = self._alert_on_rate and self._error_rate and self._error_rate.sustained
            if not (self._rate_limit.suppressed or is_sustained) or message.time >= end:
                return

    def _evaluate_batch(self, batch: RecordBatch, message: ReplayMessage) -> None:
        groups, self._miner = batch.group_by_pattern(self._miner)
        evaluation = self._evaluator.evaluate_batch(groups, self._patterns, self._rate_limit, message.time)
        self._rate_limit = evaluation.rate_limit
        deferred_ids = self._rate_limit.deferred_pattern_ids
        for pattern in evaluation.patterns.values():
            if pattern.notified_at or pattern.id in deferred_ids:
                self._patterns[pattern.id] = pattern
        message.alerts += evaluation.alerts
        message.line_numbers += evaluation.line_numbers
        if self._alert_on_rate:
            self._evaluate_rate(groups, message)

    def _evaluate_rate(self, groups: Mapping[str, PatternOccurrences], message: ReplayMessage) -> None:
        """Add an alert to `message` if a sustained rate of errors begins or ends."""
        previous = self._error_rate or ErrorRate.start_at(self._start)
        self._error_rate = previous.with_errors(groups, (), MINUTE, message.time)
        old, new = previous.sustained, self._error_rate.sustained
        if not (sustained := old or new) or (old and new):
            return
        sample = groups[new.pattern_id].sample if new else None
        check, pattern_id = self._evaluator.check, sustained.pattern_id
        message.alerts.append(
            Alert(
                key=f"log/{check}/rate/{message.time.isoformat()}",
                check=check,
                transition=Transition.OPENED if new else Transition.RECOVERED,
                severity=self._evaluator.get_severity(sustained.level),
                summary=f"Sustained rate {'of' if new else 'ended after'} {sustained.error_count:,} errors",
                quote=sample.quote if sample else "",
                raised_at=message.time,
                part=pattern_id,
                needs_diagnosis=pattern_id not in self._diagnosed_ids,
            )
        )
        message.line_numbers.append([sample.line_number] if sample else [])
        self._diagnosed_ids.add(pattern_id)

    def _iter_timed_records(self) -> Iterator[tuple[LogRecord, datetime]]:
        time: datetime | None = None
        for record in self._iter_records():
            if not record.is_alerting:
                self.warning_count += 1
                continue
            self.error_count += 1
            if self.has_timestamps:
                previous = time or self._start
                time = record.get_time(previous, self._zone) or previous
            else:
                time = self._start + record.line_number * SECOND
            yield record, time

    def _iter_records(self) -> Iterator[LogRecord]:
        try:
            with open_log(self._path) as stream:
                blocks = iter_blocks(stream, 0, in_long_line=False, is_complete=True)
                content = (block.lines for block in blocks if block.lines)
                if first := next(content, b""):
                    self._find_start_time(first.splitlines()[:_SAMPLED_LINES])
                    for lines in chain([first], content):
                        yield from self._assembler.process_block(lines)
        except READ_ERRORS as error:
            raise PulseError(format_read_error(self._path, error)) from error
        if last := self._assembler.close_record():
            yield last

    def _find_start_time(self, sample: list[bytes]) -> None:
        heads = [raw for raw in sample if raw[:1].strip()] or sample
        earliest = self._start - 333 * DAY
        times = [time for raw in heads if (time := parse_line_time(raw, earliest, self._zone))]
        # Stack trace lines have no timestamps, so one line in ten is enough.
        self.has_timestamps = len(times) * 10 >= len(heads)
        current_minute = self._start.replace(second=0, microsecond=0)
        self._start = times[0] if self.has_timestamps else current_minute - SECOND

"""Counts the records that repeat an earlier one with other numbers, as most records of an outage do.

Matching a learned pattern costs a small fraction of parsing, normalizing and extracting targets.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from .continuations import is_standalone
from .line_patterns import VARIABLE_BYTES, Span, compile_line_pattern, replace_numbers
from .lines import LogLine
from .patterns import MAX_SAMPLED_TARGETS
from .prefilter import ZERO_DIGITS_TABLE
from .records import LogRecord, parse_line_time
from .targets import TargetMention, iter_mentions
from .timestamps import convert_match, find_seconds_span, find_timestamp

_PARSES_PER_PATTERN = 4
"""Compiling a pattern costs as much as parsing its lines several times, so rare lines are not learned."""
_MAX_LINE_BYTES, _MAX_PATTERN_BYTES, _MAX_TOTAL_BYTES = 1200, 30_000, 500_000
_MAX_PATTERNS_PER_KEY, _MAX_CACHE_ENTRIES = 16, 10_000
_MAX_REPEAT_TIMES = 1000
_SAMPLE_NUMBERS = ("1", "22", "333", "4444", "55555")

_EMPTY_GROUP = 1

type _Normalizer = Callable[[str], str]
type _Parts = tuple[bytes, ...]
"""The text of several groups, as `Match.group` returns it."""


class _TargetField(NamedTuple):
    """The groups of a pattern from which a target's name is derived."""

    groups: tuple[int, ...]
    normalize: _Normalizer

    def get_name(self, match: re.Match[bytes]) -> str:
        return self.normalize(b"".join(match.group(*self.groups)).decode().lower())


class _TimeField(NamedTuple):
    groups: tuple[int, ...] = (_EMPTY_GROUP, _EMPTY_GROUP)
    """The groups of the timestamp without its seconds, so that the timestamps of one minute are equal."""
    format: re.Pattern[str] | None = None
    seconds_index: int = 0
    """The position in `groups` at which `seconds` is inserted for parsing."""
    seconds: bytes = b""


@dataclass(slots=True)
class KnownText:
    """The pattern of a quiet line or of a record, and the record's repeats in the current batch."""

    pattern: re.Pattern[bytes]
    line_count: int = 1
    is_quiet: bool = True
    time_field: _TimeField = field(default_factory=_TimeField)
    target_fields: Sequence[_TargetField] = ()
    record: LogRecord | None = None
    """The first matching record in the batch. Until there is one, a match is not a repeat."""
    seen_targets: dict[_TargetField, set[str | _Parts]] = field(
        default_factory=dict[_TargetField, set[str | _Parts]]
    )
    """The names in the batch, and a text for each. A field is removed once the batch ignores new names."""
    repeat_times: list[_Parts] = field(default_factory=list[_Parts])
    """The `time_field` of each repeat that is not yet in `minute_counts`."""
    minute_counts: Counter[int] = field(default_factory=Counter[int])

    def add_record(self, record: LogRecord, match: re.Match[bytes]) -> None:
        if self.record is None:
            self.record, self.seen_targets = record, {item: set() for item in self.target_fields}
        for target_field, seen in list(self.seen_targets.items()):
            if (name := target_field.get_name(match)) not in seen:
                seen.update((name, match.group(*target_field.groups)))
            if len(seen) // 2 > MAX_SAMPLED_TARGETS + 1:  # one name may be empty, which is no target
                del self.seen_targets[target_field]

    def undo_repeat(self) -> None:
        self.repeat_times.pop()


class RepeatCounter:
    """The patterns learned from one log. Each learned record must also be added to the current batch."""

    def __init__(self) -> None:
        self._now = datetime.now(UTC)
        self._zone: tzinfo = UTC
        self._known_texts: dict[bytes, list[KnownText]] = {}
        """By first line without `VARIABLE_BYTES`."""
        self._total_bytes = 0
        self._parse_counts = Counter[bytes]()
        self._minutes: dict[bytes, int] = {}

    def start_batch(self, now: datetime, zone: tzinfo) -> None:
        """Forget the records of the previous batch, but keep the patterns."""
        self._now, self._zone, self._minutes = now, zone, {}
        for known in self._iter_known_texts():
            known.record = None
            known.repeat_times.clear()
            known.minute_counts.clear()

    def count_repeat(self, lines: list[bytes], index: int) -> KnownText | None:
        """Count and return the known text that `lines` repeat from `index`, unless they add a target."""
        raw = lines[index]
        for known in self._known_texts.get(raw.translate(None, VARIABLE_BYTES), ()):
            text = raw if known.line_count == 1 else b"\n".join(lines[index : index + known.line_count])
            if not (match := known.pattern.fullmatch(text)):
                continue
            if not known.record:
                return known if known.is_quiet else None
            if known.seen_targets:
                for item, seen in known.seen_targets.items():
                    if match.group(*item.groups) not in seen and item.get_name(match) not in seen:
                        return None
            if len(known.repeat_times) >= _MAX_REPEAT_TIMES:
                self._count_minutes(known)
            known.repeat_times.append(match.group(*known.time_field.groups))
            return known
        return None

    def pop_counts(self) -> Iterator[tuple[LogRecord, Mapping[int, int]]]:
        """Yield each record that has new repeats, with their count by minute."""
        for known in self._iter_known_texts():
            self._count_minutes(known)
            if known.record and known.minute_counts:
                yield known.record, known.minute_counts
                known.minute_counts = Counter()

    def learn_lines(self, lines: Sequence[bytes], head: LogLine, record: LogRecord | None) -> None:
        """Learn the `lines` of `record`, or one quiet line. `head` is the first line, parsed."""
        if not lines or not lines[0] or max(map(len, lines)) > _MAX_LINE_BYTES:
            return
        raw, key = b"\n".join(lines), lines[0].translate(None, VARIABLE_BYTES)
        known_texts = self._known_texts.get(key, [])
        known = next((item for item in known_texts if item.pattern.fullmatch(raw)), None)
        if not known and self._should_learn(key, raw) and is_standalone(head):
            known = self._build_record_text(raw, record) if record else self._build_quiet_text(raw)
            if known:
                # A record with a trace must be tried before one that is only its first line.
                self._known_texts[key] = sorted([*known_texts, known], key=lambda item: -item.line_count)
                self._total_bytes += len(raw)
        if known and record and (match := known.pattern.fullmatch(raw)):
            known.add_record(record, match)

    def _iter_known_texts(self) -> Iterator[KnownText]:
        return (known for known_texts in self._known_texts.values() for known in known_texts)

    def _should_learn(self, key: bytes, raw: bytes) -> bool:
        if len(self._parse_counts) >= _MAX_CACHE_ENTRIES:
            self._parse_counts.clear()
        self._parse_counts[key] += 1
        return (
            self._parse_counts[key] % _PARSES_PER_PATTERN == 0
            and len(raw) <= min(_MAX_PATTERN_BYTES, _MAX_TOTAL_BYTES - self._total_bytes)
            and len(self._known_texts.get(key, ())) < _MAX_PATTERNS_PER_KEY
        )

    def _build_quiet_text(self, raw: bytes) -> KnownText:
        timestamp = find_timestamp(raw.decode("latin-1"), self._now, self._zone)
        return KnownText(compile_line_pattern(raw, (), timestamp.match.span() if timestamp else (0, 0)))

    def _build_record_text(self, raw: bytes, record: LogRecord) -> KnownText | None:
        """Return None if the timestamp or a target of `record` does not occur verbatim in `raw`."""
        time_indexes = [0] * 4
        if timestamp := find_timestamp(record.head.timestamp or record.head.text, self._now, self._zone):
            match = timestamp.match
            if not match[0].isascii() or (start := raw.find(match[0].encode())) < 0:
                return None
            indexes = (match.start(), *find_seconds_span(match), match.end())
            time_indexes = [index - match.start() + start for index in indexes]
        elif parse_line_time(record.previous_line, self._now, self._zone):
            return None
        if (mentions := _locate_mentions(raw, record)) is None:
            return None
        markers = sorted({*time_indexes, *(index for span, _ in mentions for index in span)})

        def list_groups(start: int, end: int) -> tuple[int, ...]:
            """Start with the empty group, since `Match.group` returns a tuple only for several groups."""
            groups = (group for group, index in enumerate(markers, _EMPTY_GROUP + 1) if start <= index < end)
            return _EMPTY_GROUP, *groups

        start, seconds_start, seconds_end, end = time_indexes
        before, after = list_groups(start, seconds_start), list_groups(seconds_end, end)
        seconds = raw[seconds_start:seconds_end].translate(ZERO_DIGITS_TABLE)
        return KnownText(
            compile_line_pattern(raw, markers, (start, end)),
            line_count=raw.count(b"\n") + 1,
            is_quiet=False,
            time_field=_TimeField(before + after, timestamp and timestamp.match.re, len(before), seconds),
            target_fields=[_TargetField(list_groups(*span), normalize) for span, normalize in mentions],
        )

    def _count_minutes(self, known: KnownText) -> None:
        _, time_format, seconds_index, seconds = known.time_field
        for parts, count in Counter(known.repeat_times).items():
            text = b"".join((*parts[:seconds_index], seconds, *parts[seconds_index:]))
            known.minute_counts[self._minutes.get(text) or self._parse_minute(text, time_format)] += count
        known.repeat_times.clear()

    def _parse_minute(self, text: bytes, time_format: re.Pattern[str] | None) -> int:
        match = time_format and time_format.match(text.decode())
        time = (match and convert_match(match, self._now, self._zone)) or self._now
        if len(self._minutes) >= _MAX_CACHE_ENTRIES:
            self._minutes.clear()
        minute = self._minutes[text] = int(time.timestamp() // 60)
        return minute


def _locate_mentions(raw: bytes, record: LogRecord) -> set[tuple[Span, _Normalizer]] | None:
    """Return the spans of `raw` whose numbers can change a target, or None if one is not found."""
    located: set[tuple[Span, _Normalizer]] = set()
    for mention in filter(_is_variable, iter_mentions(record) if record.is_alerting else ()):
        if not (matches := list(re.finditer(re.escape(mention.text.encode(errors="replace")), raw.lower()))):
            return None
        located.update((match.span(), mention.normalize) for match in matches)
    return located


def _is_variable(mention: TargetMention) -> bool:
    """Return whether the target's name depends on the numbers in its text: `db1` does, `job 812` does not."""
    texts = {mention.text, *(replace_numbers(mention.text, number) for number in _SAMPLE_NUMBERS)}
    return len(set(map(mention.normalize, texts))) > 1

"""Assembles lines into records, keeping those at warning level or above."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from ..common.expressions import TimedPattern
from . import stack_traces
from .continuations import get_continuation, is_indented, is_standalone, is_trace_line
from .encodings import DEFAULT_ENCODING, get_encoded_length
from .levels import LogLevel
from .lines import MAX_JSON_LINE_BYTES, LogLine, is_system_alert, parse_line
from .prefilter import LinePrefilter
from .records import LogRecord, decode_line
from .repeats import KnownText, RepeatCounter
from .stack_traces import CRASH, FRAME, LOGGED_EXCEPTION, TRACEBACK, RootCause

_SPACE = ord(" ")
# Progress bars end lines with a bare CR, and the next message follows directly.
_BARE_CARRIAGE_RETURN = re.compile(rb"\r(?=[^\r\n])")
_OVERSIZED_JSON = f"JSON record is longer than {MAX_JSON_LINE_BYTES:,} bytes and has no level within them"

type _CountedRepeat = tuple[KnownText, int, bytes]
"""The known text, the index of its first line, and the line that started the preceding record."""


@dataclass(frozen=True)
class LogRules:
    """A check's additions to the built-in rules."""

    match: Sequence[TimedPattern] = ()
    ignore: Sequence[TimedPattern] = ()
    system: bool = False


@dataclass(slots=True)
class _SplitLine:
    """A line that a container runtime split into fragments."""

    head: LogLine
    line_number: int
    offset: int
    body: bytearray


class RecordAssembler:
    """Processes one log in blocks of whole lines. `open_record` stays open, since a trace may follow."""

    def __init__(self, rules: LogRules, repeats: RepeatCounter | None = None) -> None:
        """With `repeats`, a record that is equivalent to a yielded one may be counted there instead."""
        self.open_record: LogRecord | None = None
        self.line_count = 0
        self._rules = rules
        self._prefilter = LinePrefilter()
        self._uses_prefilter = not (rules.match or rules.system)
        self._repeats = repeats or RepeatCounter()
        # A user's pattern can depend on any digit.
        self._learns_repeats = bool(repeats) and not (rules.match or rules.ignore)
        self._split_line: _SplitLine | None = None
        self._traceback_record: LogRecord | None = None
        """Replaces the open warning if the next line shows that the traceback appended to it was uncaught."""
        self._previous_line = b""
        """The last line that started a record, of any level."""

    def process_block(
        self, block: bytes, offset: int = 0, encoding: str = DEFAULT_ENCODING
    ) -> Iterator[LogRecord]:
        """Yield the records that the UTF-8 `block` completes. `offset` and `encoding` refer to its file."""
        block = block.removesuffix(b"\n")
        text, return_count = _BARE_CARRIAGE_RETURN.subn(b"\n", block) if b"\r" in block else (block, 0)
        lines = text.split(b"\n")
        line_number, self.line_count = self.line_count + 1, self.line_count + len(lines) - return_count
        last_index = position = 0  # offsets and line numbers are computed only for parsed lines
        for index, line in self._select_lines(text, lines):
            if line is None:
                record = self.close_record()
            else:
                start = position
                position += sum(map(len, lines[last_index:index])) + index - last_index
                skipped = block[start:position]
                last_index, line_number = index, line_number + skipped.count(b"\n")
                offset += get_encoded_length(skipped, encoding)
                record = self._process_line(line, lines[index], line_number, offset)
            if record:
                yield record

    def close_record(self) -> LogRecord | None:
        record, self.open_record = self.open_record, None
        if record and self._rules.ignore:
            texts = (record.head.text, record.root_cause.cause)
            if any(pattern.search(text) for pattern in self._rules.ignore for text in texts if text):
                return None
        if record and self._learns_repeats and not record.root_cause.awaits_exception:
            self._repeats.learn_lines(record.raw_lines, record.head, record)
        return record

    def _select_lines(self, text: bytes, lines: list[bytes]) -> Iterator[tuple[int, LogLine | None]]:
        """Parse and yield, by index, the `lines` of `text` that are neither certainly quiet nor repeats.

        A skipped line that ends the open record is yielded as None.
        """
        prefilter, use_prefilter, count_repeat = (
            self._prefilter,
            self._uses_prefilter,
            self._repeats.count_repeat,
        )
        indexes = prefilter.iter_undecided_indexes(text, lines) if use_prefilter else range(len(lines))
        repeat: _CountedRepeat | None = None  # the record directly before `index`, if it was counted
        next_index, line_count = 0, len(lines)
        for index in chain(indexes, [line_count]):
            if index != next_index:
                while self._split_line and next_index < index:  # a fragment can resemble a quiet line
                    yield next_index, parse_line(decode_line(lines[next_index]))
                    next_index += 1
                if index < next_index:  # this line is part of `repeat`
                    continue
                if index > next_index:  # the preceding lines are quiet
                    if self.open_record:
                        yield index, None
                    repeat, self._previous_line = None, lines[index - 1]
            if index == line_count:
                break
            raw, record, next_index = lines[index], self.open_record, index + 1
            continues_record = self._split_line or (record and record.root_cause.awaits_exception)
            # Safe words do not skip the first line, so that its header is learned: that is the faster test.
            can_skip = use_prefilter and index and not (continues_record or record or repeat)
            is_skipped = can_skip and prefilter.is_known_safe(raw)
            if not (is_skipped or continues_record) and (known := count_repeat(lines, index)):
                if record:
                    yield index, None
                repeat = None if known.is_quiet else (known, index, self._previous_line)
                next_index, self._previous_line = index + known.line_count, raw
            elif is_skipped or (can_skip and prefilter.is_safe(raw)):
                if raw and raw[0] > _SPACE:
                    self._previous_line = raw
            else:
                line = parse_line(decode_line(raw))
                if repeat and not is_standalone(line):
                    yield from self._reopen_repeat(repeat, lines)
                repeat = None
                yield index, line
        if repeat:  # the next block may continue it
            yield from self._reopen_repeat(repeat, lines)

    def _reopen_repeat(self, repeat: _CountedRepeat, lines: list[bytes]) -> Iterator[tuple[int, LogLine]]:
        """Undo the count of `repeat` and parse it, so that further lines can be appended to its record."""
        known, start, self._previous_line = repeat
        known.undo_repeat()
        for index in range(start, start + known.line_count):
            yield index, parse_line(decode_line(lines[index]))

    def _process_line(self, line: LogLine, raw: bytes, line_number: int, offset: int) -> LogRecord | None:
        if split_line := self._split_line:
            return self._process_fragment(split_line, line)
        if line.is_partial:
            self._split_line = _SplitLine(line, line_number, offset, bytearray(line.body.encode()))
        return self._process_parsed_line(_flag_oversized_json(line, len(raw)), raw, line_number, offset)

    def _process_fragment(self, split_line: _SplitLine, fragment: LogLine) -> LogRecord | None:
        """Join the fragments of a JSON record whose first fragment has no level. Skip any other fragment."""
        head, body = split_line.head, split_line.body
        self._split_line = split_line if fragment.is_partial else None
        if head.has_explicit_level or not head.body.startswith("{"):
            return None
        if len(body) <= MAX_JSON_LINE_BYTES:
            body += fragment.body.encode()
        if fragment.is_partial:
            return None
        if self.open_record and self.open_record.head is head:
            self.open_record = None
        line = _flag_oversized_json(parse_line(decode_line(bytes(body))), len(body))
        line.source, line.timestamp = head.source, line.timestamp or head.timestamp
        return self._process_parsed_line(line, b"", split_line.line_number, split_line.offset)

    def _process_parsed_line(
        self, line: LogLine, raw: bytes, line_number: int, offset: int
    ) -> LogRecord | None:
        rules = self._rules
        matched = bool(rules.match) and any(pattern.search(line.text) for pattern in rules.match)
        urgent = matched or (rules.system and is_system_alert(line))
        traceback_record, self._traceback_record = self._traceback_record, None
        if record := self.open_record:
            is_warning = record.level is LogLevel.WARNING and line.source == record.head.source
            is_first_frame = traceback_record or not record.root_cause.awaits_exception
            if is_warning and is_first_frame and stack_traces.ENTRY_FRAME.match(line.body):
                closed_record = self.close_record()
                self.open_record = traceback_record or self._create_error_record(line, line_number, offset)
                self.open_record.root_cause.awaits_exception = True
                if traceback_record:
                    traceback_record.add_line(line.body)
                return closed_record
            if self._try_append_line(record, line, urgent):
                record.add_raw_line(raw, is_whole=not line.is_partial and bool(raw or not line.body))
                if is_warning and line.body.startswith(TRACEBACK):
                    self._traceback_record = self._create_error_record(line, line_number, offset)
                return None
        if not urgent and self._is_orphan_continuation(line):
            return None

        closed_record = self.close_record() if self.open_record else None
        level = max(line.level, LogLevel.ERROR) if urgent else line.level
        if level:
            is_alerting = urgent or (level >= LogLevel.ERROR and not rules.system)
            self.open_record = LogRecord(line, line_number, offset, level, is_alerting, self._previous_line)
            self.open_record.raw_lines = [raw]
            self._parse_inline_trace(self.open_record, line)
        else:
            self._learn_quiet_line(line, raw)
        self._previous_line = raw
        return closed_record

    def _learn_quiet_line(self, line: LogLine, raw: bytes) -> None:
        has_header = 0 < line.quiet_prefix_length <= len(raw) and not is_indented(line) and raw[0]
        is_new_header = has_header and self._prefilter.add_header(raw[: line.quiet_prefix_length])
        if self._learns_repeats and not (is_new_header and self._uses_prefilter):
            self._repeats.learn_lines([raw], line, None)

    def _create_error_record(self, line: LogLine, line_number: int, offset: int) -> LogRecord:
        is_alerting = not self._rules.system
        return LogRecord(line, line_number, offset, LogLevel.ERROR, is_alerting, self._previous_line)

    @staticmethod
    def _try_append_line(record: LogRecord, line: LogLine, urgent: bool) -> bool:
        """Append `line` to `record` if it is a continuation, and return whether it was."""
        text = get_continuation(record, line) if line.source == record.head.source else None
        # An urgent line must not be absorbed by another record, unless it is part of its trace.
        if text is None or (urgent and not (record.is_alerting and is_trace_line(record, line))):
            return False
        record.add_line(text)
        return True

    def _is_orphan_continuation(self, line: LogLine) -> bool:
        """Return whether `line` continues a quiet record, or one that an earlier probe read."""
        if line.has_explicit_level or CRASH.match(line.body):
            return False
        if not line.body.strip():
            return True
        if not line.level:
            return is_indented(line)
        if FRAME.match(line.body) or stack_traces.DETAIL.search(line.body):
            return True
        if is_indented(line) or LOGGED_EXCEPTION.match(line.body):
            head = parse_line(decode_line(self._previous_line))
            return is_indented(head) or (head.has_explicit_level and not head.level)
        return False

    @staticmethod
    def _parse_inline_trace(record: LogRecord, line: LogLine) -> None:
        """Parse a trace embedded in a structured line, or one that starts in the record's first line."""
        if stack_traces.is_cause_deferred(line.body):
            record.root_cause.awaits_exception = True
        line.message, _, rest = line.message.replace("#012", "\n").partition("\n")
        if trace := "\n".join(filter(None, (line.error, rest))):
            record.root_cause = RootCause(trace.splitlines())
            record.root_cause.cause = record.root_cause.cause or line.error.partition("\n")[0]
            record.root_cause.awaits_exception = False


def _flag_oversized_json(line: LogLine, byte_count: int) -> LogLine:
    """Replace a JSON record whose level may be in the part that was skipped with an error that says so."""
    if byte_count <= MAX_JSON_LINE_BYTES or line.has_explicit_level or not line.body.startswith("{"):
        return line
    text = f"{_OVERSIZED_JSON}: {line.body}"
    return LogLine(text, text, _OVERSIZED_JSON, LogLevel.ERROR, has_explicit_level=True, source=line.source)

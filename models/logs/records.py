"""A log record: a line at warning level or above, with its continuation lines."""

from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from ..common.masking import mask_secrets
from ..common.text import format_count, truncate_text
from .fields import move_large_fields_last
from .levels import LogLevel
from .lines import MAX_LINE_BYTES, LogLine, parse_line
from .stack_traces import RootCause
from .timestamps import parse_timestamp

MAX_QUOTE_LENGTH = 2000
_MAX_RAW_LINES = 300
_FIRST_LINES, _LAST_LINES = 8, 6


@dataclass(slots=True)
class LogRecord:
    head: LogLine
    line_number: int
    """The number of the first line, counted from where reading started."""
    offset: int
    level: LogLevel
    is_alerting: bool
    """False for a record that is only counted."""
    previous_line: bytes = b""
    """The preceding line, whose timestamp is used if the record has none."""
    raw_lines: list[bytes] = field(default_factory=list[bytes])
    """The lines as they were read. Empty if there are too many, or if one was split into fragments."""
    position: str = ""
    """The file offset or journal cursor at which the record can be reread."""
    root_cause: RootCause = field(default_factory=RootCause)
    first_lines: list[str] = field(default_factory=list[str])
    last_lines: deque[str] | None = None
    continuation_count: int = 0

    def add_line(self, text: str) -> None:
        self.root_cause.process_line(text)
        self.continuation_count += 1
        if len(self.first_lines) < _FIRST_LINES:
            self.first_lines.append(text)
        else:
            self.last_lines = self.last_lines or deque(maxlen=_LAST_LINES)
            self.last_lines.append(text)

    def add_raw_line(self, raw: bytes, *, is_whole: bool) -> None:
        if is_whole and 0 < len(self.raw_lines) < _MAX_RAW_LINES:
            self.raw_lines.append(raw)
        else:
            self.raw_lines.clear()

    def get_time(self, after: datetime, zone: tzinfo = UTC) -> datetime | None:
        timestamp = parse_timestamp(self.head.timestamp or self.head.text, after, zone)
        return timestamp or (parse_line_time(self.previous_line, after, zone) if self.previous_line else None)

    def format_quote(self) -> str:
        """Return the masked, truncated text. A long trace loses its middle but keeps its root cause."""
        last = list(self.last_lines or ())
        skipped = self.continuation_count - len(self.first_lines) - len(last)
        ellipsis = [f"… {format_count(skipped, 'line')} …"] if skipped else []
        text = mask_secrets("\n".join([self.head.text, *self.first_lines, *ellipsis, *last])).rstrip()
        cause = truncate_text(mask_secrets(self.root_cause.cause), MAX_QUOTE_LENGTH // 4)
        if cause[:-1] in (quote := truncate_text(text, MAX_QUOTE_LENGTH)):
            return quote
        return f"{truncate_text(text, MAX_QUOTE_LENGTH - len(cause) - 1)}\n{cause}"


def decode_line(raw: bytes) -> str:
    # A writer leaves leading NULs in a file that was truncated while it had it open.
    raw = raw.lstrip(b"\0")
    if len(raw) > MAX_LINE_BYTES:
        raw = move_large_fields_last(raw.decode(errors="replace")).encode()
    return raw[:MAX_LINE_BYTES].decode(errors="replace").removeprefix("\ufeff").rstrip("\r")


def parse_line_time(raw: bytes, after: datetime, zone: tzinfo) -> datetime | None:
    line = parse_line(decode_line(raw))
    return parse_timestamp(line.timestamp or line.text, after, zone)

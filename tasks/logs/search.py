"""Searches the lines of a log by text and time. It uses no cursor, and reads a bounded amount."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from io import BufferedIOBase
from pathlib import Path
from time import monotonic

from ...models.common.masking import mask_secrets
from ...models.common.text import truncate_text
from ...models.common.times import DAY
from ...models.logs.encodings import MAX_BOM_BYTES, transcode_to_utf8
from ...models.logs.lines import parse_line
from ...models.logs.records import decode_line, parse_line_time
from .streams import read_encoding

MAX_SEARCH_BYTES = 8 * 1024 * 1024
MAX_LINE_LENGTH = 300
_BLOCK_BYTES = 65_536
_MAX_CONTINUATION_LINES = 100
_BATCH_LINES = 200


@dataclass(frozen=True)
class LogQuery:
    now: datetime
    zone: tzinfo
    text: str = ""
    """Plain text, case-insensitive. Empty matches every line."""
    since: datetime | None = None
    until: datetime | None = None
    limit: int = 30

    def parse_time(self, raw: bytes) -> datetime | None:
        return parse_line_time(raw, self.now - 333 * DAY, self.zone)


def read_file_range(path: Path, query: LogQuery) -> tuple[list[bytes], bool]:
    """Return the lines of about the query's period, and whether `MAX_SEARCH_BYTES` cut off its start."""
    with path.open("rb") as stream:
        size, encoding = os.fstat(stream.fileno()).st_size, read_encoding(stream)
        start = _bisect_file(stream, size, encoding, query, query.since)[0] if query.since else 0
        end = _bisect_file(stream, size, encoding, query, query.until)[1] if query.until else size
        # The margins complete the lines at both ends.
        start, end = max(start - _BLOCK_BYTES, 0), min(end + _BLOCK_BYTES, size)
        bounded_start = max(start, end - MAX_SEARCH_BYTES)
        return _read_lines(stream, bounded_start, end, encoding), bounded_start > start


def find_matching_lines(lines: Sequence[bytes], query: LogQuery, deadline: float) -> tuple[list[str], bool]:
    """Return the last matches, masked, and whether the `monotonic` time `deadline` ended the search."""
    lines, text = _drop_private_keys(lines), query.text.casefold()
    matches: list[str] = []
    for index in _iter_candidate_indexes(lines, text):
        if len(matches) >= query.limit:
            break
        if monotonic() > deadline:
            return matches[::-1], True
        decoded = decode_line(lines[index])
        # In JSON, the text may be escaped.
        if (text in decoded.casefold() or "\\" in decoded) and _is_in_period(lines, index, query):
            line = parse_line(decoded)
            # Match the masked line, so that a search cannot confirm a guess at a secret.
            if text in (masked := mask_secrets(line.text)).casefold():
                has_prefix = line.timestamp and line.timestamp not in masked
                time = query.parse_time(lines[index]) if has_prefix else None
                prefix = f"{time.astimezone(query.zone):%Y-%m-%d %H:%M:%S} " if time else ""
                matches.append(prefix + truncate_text(masked, MAX_LINE_LENGTH))
    return matches[::-1], False


def _iter_candidate_indexes(lines: Sequence[bytes], text: str) -> Iterator[int]:
    """Yield the indexes of `lines`, last first, except for batches that cannot contain `text`."""
    for start in reversed(range(0, len(lines), _BATCH_LINES)):
        batch = lines[start : start + _BATCH_LINES]
        decoded = b"\n".join(batch).decode(errors="replace")
        if "\\" in decoded or text in decoded.casefold():
            yield from reversed(range(start, start + len(batch)))


def _is_in_period(lines: Sequence[bytes], index: int, query: LogQuery) -> bool:
    """A line without a timestamp has that of an earlier line. If there is none, it is in every period."""
    if not (query.since or query.until):
        return True
    preceding = reversed(lines[max(index - _MAX_CONTINUATION_LINES, 0) : index + 1])
    time = next(filter(None, map(query.parse_time, preceding)), None)
    return time is None or (query.since or time) <= time <= (query.until or time)


def _drop_private_keys(lines: Sequence[bytes]) -> Sequence[bytes]:
    """Omit the bodies of private keys, whose lines are not recognizable one by one."""
    if b"PRIVATE KEY" not in b"\n".join(lines):
        return lines
    kept: list[bytes] = []
    remaining_count = 0
    for raw in lines:
        if b"PRIVATE KEY" in raw and b"-----END" in raw:
            if not remaining_count and b"-----BEGIN" not in raw:  # the range starts inside a key
                del kept[-_MAX_CONTINUATION_LINES:]
            remaining_count = 0
        elif b"PRIVATE KEY" in raw and b"-----BEGIN" in raw:
            remaining_count = _MAX_CONTINUATION_LINES
        elif remaining_count:
            remaining_count -= 1
        else:
            kept.append(raw)
    return kept


def _bisect_file(
    stream: BufferedIOBase, size: int, encoding: str, query: LogQuery, time: datetime
) -> tuple[int, int]:
    """Return two offsets between which the lines at `time` lie. A block without a timestamp stops it."""
    low, high = 0, size
    while high - low > _BLOCK_BYTES:
        middle = (low + high) // 2
        lines = _read_lines(stream, middle, middle + _BLOCK_BYTES, encoding)[:_MAX_CONTINUATION_LINES]
        found = next(filter(None, map(query.parse_time, lines)), None)
        if found is None or found == time:
            break
        low, high = (middle, high) if found < time else (low, middle)
    return low, high


def _read_lines(stream: BufferedIOBase, start: int, end: int, encoding: str) -> list[bytes]:
    # The offset is aligned to the code units of every encoding.
    start = stream.seek(start // MAX_BOM_BYTES * MAX_BOM_BYTES)
    data = transcode_to_utf8(stream.read(max(end - start, 0)), encoding)
    # An incomplete line at either end may hold an unrecognizable part of a secret.
    return data.split(b"\n")[bool(start) : -1]

"""Reads the new lines of a check's log files."""

import os
import time
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path

from ...models.logs.assembler import RecordAssembler
from ...models.logs.cursors import FilePosition, LogCursor, compute_fingerprint
from ...models.logs.encodings import transcode_to_utf8
from ...models.logs.lines import parse_line
from ...models.logs.records import decode_line
from .read_state import TRACE_WAIT_S, LogReadState
from .rotation import FOLLOW_TIMEOUT_NS, expand_globs, locate_positions
from .stream_cache import SeekIncompleteError
from .streams import (
    BLOCK_BYTES,
    READ_ERRORS,
    format_read_error,
    is_compressed,
    iter_blocks,
    open_log,
    read_encoding,
)

PARTIAL_LINE_TIMEOUT_S = 60
"""After this timeout, a final line is read without its newline."""
_CONTEXT_BYTES, _LINES_BEFORE, _LINES_AFTER = 32_768, 20, 40


class LogFileReader:
    def __init__(self, patterns: Sequence[Path]) -> None:
        self._patterns = patterns
        self.sources = tuple(map(str, patterns))

    def read_records(self, cursor: LogCursor | None, state: LogReadState) -> LogCursor | None:
        """Read new records into `state` and return the new cursor, or None if no start position is known."""
        files = expand_globs(self._patterns, state)
        if state.errors and not files and (cursor is None or cursor.sources != self.sources):
            return cursor
        cursor = cursor or LogCursor()
        try:
            located, positions = locate_positions(cursor, files, cursor.sources != self.sources, state)
        except SeekIncompleteError:
            state.behind_bytes += 1
            return cursor
        newest = cursor.newest_ns
        for position, file_stat in located:
            now_ns = time.time_ns()
            newest = max(newest, min(file_stat.st_mtime_ns, now_ns))
            if position.finished != (file_stat.st_size, file_stat.st_mtime_ns):
                position = _read_file(position, file_stat, state)
            elif now_ns - file_stat.st_ctime_ns > FOLLOW_TIMEOUT_NS and Path(position.path) not in files:
                continue
            positions.append(position)
        if not state.behind_bytes:
            state.streams.clear()
        positions.sort(key=lambda position: position.path)
        return LogCursor(sources=self.sources, positions=tuple(positions), newest_ns=newest)

    def read_context(self, record_position: str, cursor: LogCursor) -> list[str]:
        """Return the lines around `record_position`, if the check still follows its file."""
        inode, _, offset = record_position.partition(":")
        position = next((candidate for candidate in cursor.positions if str(candidate.inode) == inode), None)
        if position is None or cursor.sources != self.sources:
            return []
        start = max(int(offset) - _CONTEXT_BYTES, 0)
        try:
            with open_log(Path(position.path)) as stream:
                encoding = read_encoding(stream)
                stream.seek(start)
                preceding = transcode_to_utf8(stream.read(int(offset) - start), encoding)
                before = preceding.splitlines()[bool(start) :]
                after = transcode_to_utf8(stream.read(_CONTEXT_BYTES), encoding).splitlines()
                if stream.read(1):
                    after.pop()  # a truncated line can end in an unrecognizable part of a secret
        except READ_ERRORS:
            return []
        lines = before[-_LINES_BEFORE:] + after[:_LINES_AFTER]
        return [parse_line(decode_line(raw)).text for raw in lines]


def _read_file(position: FilePosition, file_stat: os.stat_result, state: LogReadState) -> FilePosition:
    if (state.line_count or state.behind_bytes) and state.is_exhausted:
        state.behind_bytes += max(file_stat.st_size - position.offset, 1)
        return position
    try:
        with state.streams.open_stream(Path(position.path), position.offset, state.deadline) as stream:
            encoding = read_encoding(stream)
            # If the file was rotated after it was located, the next probe locates it again.
            is_moved = os.fstat(stream.fileno()).st_ino != position.inode
            if is_moved or not position.matches_stream(stream):
                state.behind_bytes += 1
                return position
            return _read_stream(stream, encoding, position, file_stat, state)
    except FileNotFoundError:
        return position
    except SeekIncompleteError:
        state.behind_bytes += 1
        return position
    except READ_ERRORS as error:
        state.errors.append(format_read_error(position.path, error))
        return position


def _read_stream(
    stream: BufferedIOBase,
    encoding: str,
    position: FilePosition,
    file_stat: os.stat_result,
    state: LogReadState,
) -> FilePosition:
    compressed = is_compressed(Path(position.path))
    is_complete = compressed or time.time() - file_stat.st_mtime > PARTIAL_LINE_TIMEOUT_S
    assembler = RecordAssembler(state.rules, state.repeats)
    offset, in_long_line = position.offset, position.in_long_line

    def read_to_end() -> bool:
        """Read to the end of the file. Return False if the probe's budget ran out first."""
        nonlocal offset, in_long_line
        stream.seek(offset)
        for block in iter_blocks(stream, offset, in_long_line, is_complete, encoding):
            for record in (
                assembler.process_block(block.lines, block.start, block.encoding) if block.lines else ()
            ):
                state.add_record(record, f"{position.inode}:{record.offset}")
            offset, in_long_line = block.end, block.in_long_line
            if state.is_exhausted and offset - position.offset >= BLOCK_BYTES // 2:
                return False
        return True

    def get_trace_wait() -> float:
        """Return the seconds left to wait for the open record's stack trace."""
        age = time.time() - os.fstat(stream.fileno()).st_mtime
        return TRACE_WAIT_S - age if assembler.open_record and -1 < age < TRACE_WAIT_S else 0

    try:
        at_end = read_to_end()
        if at_end and (wait_s := get_trace_wait()):
            pending_record = assembler.open_record
            time.sleep(min(wait_s, TRACE_WAIT_S))
            at_end = read_to_end() and (assembler.open_record is pending_record or not get_trace_wait())
            has_more = False  # a continuously written log must not trigger back-to-back probes
        else:
            has_more = not at_end
    except READ_ERRORS as error:  # records before a corrupt section are kept, and not read again
        state.errors.append(format_read_error(position.path, error))
        at_end, has_more, compressed = True, False, True

    if record := assembler.open_record:
        if not at_end and record.offset > position.offset:
            offset, in_long_line = record.offset, False  # the next probe rereads the whole record
        else:
            state.add_record(assembler.close_record(), f"{position.inode}:{record.offset}")
    for record, minute_counts in state.repeats.pop_counts():
        state.batch.add_repeats(record, minute_counts)
    state.line_count += assembler.line_count
    if has_more:
        state.behind_bytes += max(file_stat.st_size - offset, int(compressed))
    finished = at_end and (compressed or offset == file_stat.st_size)
    return FilePosition(
        path=position.path,
        origin=position.origin,
        inode=position.inode,
        offset=offset,
        fingerprint=compute_fingerprint(stream, offset),
        in_long_line=in_long_line,
        finished=(file_stat.st_size, file_stat.st_mtime_ns) if finished else None,
        changed_ns=file_stat.st_mtime_ns,
    )

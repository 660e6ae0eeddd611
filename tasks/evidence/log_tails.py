"""Reads a bounded tail of a check's log, without its cursor."""

import os
from datetime import UTC, datetime
from pathlib import Path

from ...models.common.home import Home
from ...models.evidence.log_findings import LogTail
from ...models.logs.encodings import MAX_BOM_BYTES, transcode_to_utf8
from ..checks.types.log import LogCheck
from ..logs.journal import JournalReader
from ..logs.read_state import LogReadState
from ..logs.rotation import expand_globs
from ..logs.streams import is_compressed, read_encoding

MAX_TAIL_BYTES, MAX_TAIL_LINES, MAX_TAIL_FILES = 262_144, 1500, 3
JOURNAL_TIMEOUT_S = 2


def read_tails(check: LogCheck, home: Home, now: datetime) -> list[LogTail]:
    """Return the tail of the journal, or those of the most recently modified files."""
    if not (patterns := check.list_files(home)):
        directory = home.resolve_path(check.journal_directory) if check.journal_directory else None
        reader = JournalReader(check.units, directory, JOURNAL_TIMEOUT_S)
        return [LogTail(reader.read_last_entries(MAX_TAIL_LINES))]
    files = expand_globs(patterns, LogReadState(check.rules, now, UTC, deadline=0))
    paths = sorted(
        (path for path in files if not is_compressed(path)), key=lambda path: -files[path].st_mtime
    )
    return [_read_file_tail(path) for path in paths[:MAX_TAIL_FILES]]


def _read_file_tail(path: Path) -> LogTail:
    with path.open("rb") as stream:
        file_stat, encoding = os.fstat(stream.fileno()), read_encoding(stream)
        # The offset is aligned to the code units of every encoding.
        start = stream.seek(max(file_stat.st_size - MAX_TAIL_BYTES, 0) // MAX_BOM_BYTES * MAX_BOM_BYTES)
        data = transcode_to_utf8(stream.read(file_stat.st_size - start), encoding)
    # An incomplete line at either end may hold an unrecognizable part of a secret.
    lines = data.split(b"\n")[bool(start) : -1]
    return LogTail(lines[-MAX_TAIL_LINES:], datetime.fromtimestamp(file_stat.st_mtime, UTC))

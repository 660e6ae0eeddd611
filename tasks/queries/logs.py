"""Searches the log of a configured check."""

from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from ...models.common.base import PulseError
from ...models.signals.masked_paths import mask_path
from ..checks.types.log import LogCheck
from ..logs.journal import JournalError, JournalReader
from ..logs.read_state import LogReadState
from ..logs.rotation import expand_globs
from ..logs.search import LogQuery, find_matching_lines, read_file_range
from ..logs.streams import READ_ERRORS, format_read_error, is_compressed
from ..runtime.context import Runtime

MAX_FILES = 5
MAX_JOURNAL_ENTRIES = 10_000
SEARCH_TIMEOUT_S = 5


@dataclass
class LogSearchResult:
    lines: dict[str, list[str]] = field(default_factory=dict[str, list[str]])
    """The masked matches in log order, by source. The most recently modified source is first."""
    is_partial: bool = False
    """Whether a limit on size or time left a part of the period unsearched."""
    errors: list[str] = field(default_factory=list[str])


def search_logs(runtime: Runtime, name: str, query: LogQuery) -> LogSearchResult:
    """Return the last `query.limit` matches in each source of the log check `name`."""
    check, home = runtime.resolved.checks.get(name), runtime.home
    if not isinstance(check, LogCheck) or not runtime.is_local("checks", name):
        raise PulseError(f"{name!r} is not a log check of this host")
    result, deadline = LogSearchResult(), monotonic() + SEARCH_TIMEOUT_S

    def add_matches(source: str, lines: list[bytes], is_truncated: bool) -> None:
        matches, has_timed_out = find_matching_lines(lines, query, deadline)
        result.is_partial |= has_timed_out or (is_truncated and len(matches) < query.limit)
        if matches:
            result.lines[source] = matches

    if not (patterns := check.list_files(home)):
        directory = home.resolve_path(check.journal_directory) if check.journal_directory else None
        reader = JournalReader(check.units, directory, SEARCH_TIMEOUT_S)
        try:
            entries = reader.read_last_entries(MAX_JOURNAL_ENTRIES, query.until)
        except JournalError as error:
            raise PulseError(str(error)) from error
        deadline = monotonic() + SEARCH_TIMEOUT_S
        add_matches("the journal", entries, len(entries) >= MAX_JOURNAL_ENTRIES)
        return result

    state = LogReadState(check.rules, query.now, query.zone, deadline)
    files = expand_globs(patterns, state)
    result.errors += state.errors + state.missing
    files |= expand_globs([Path(f"{path}.1") for path in files], state)
    min_mtime = query.since.timestamp() if query.since else 0
    paths = [path for path in files if files[path].st_mtime >= min_mtime and not is_compressed(path)]
    result.is_partial = len(paths) > MAX_FILES
    for path in sorted(paths, key=lambda path: -files[path].st_mtime)[:MAX_FILES]:
        try:
            add_matches(mask_path(str(path)), *read_file_range(path, query))
        except READ_ERRORS as error:
            result.errors.append(format_read_error(path, error))
    return result

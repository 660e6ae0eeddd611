"""Expands a check's paths, and tracks its files across log rotation."""

import glob
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...models.logs.cursors import FilePosition, LogCursor, compute_fingerprint
from ...models.logs.lines import MAX_LINE_BYTES
from ...utils.globs import iter_glob
from .read_state import LogReadState
from .streams import format_read_error, is_compressed, open_log

MAX_FILES = 5000
FOLLOW_TIMEOUT_NS = 86_400 * 10**9
"""A rotated or deleted file is no longer followed once it has been unchanged for a day."""
_MAX_MISSING_FILES = 100
_MAX_COMPRESSION_IDLE_S = 60
_NAME_SEPARATOR = re.compile(r"[._-]|\Z")
_TRAILING_MARK = re.compile(r"(?:[._-](?:\d[\dT._:-]*|old|bak))?")
_INNER_MARK = re.compile(r"\.\d+|[._-]\d{4}-?\d\d[\dT._:-]*")

FileStats = dict[Path, os.stat_result]


def expand_globs(patterns: Iterable[Path], state: LogReadState) -> FileStats:
    """Return the distinct regular files that match `patterns`, and record errors in `state`."""
    files: dict[tuple[int, int], tuple[Path, os.stat_result]] = {}

    def record_error(path: Path, error: OSError) -> None:
        state.errors.append(format_read_error(path, error))

    for pattern in patterns:
        is_glob = glob.has_magic(str(pattern)) and not os.path.lexists(pattern)
        error_count = len(state.errors)
        paths = sorted(iter_glob(Path(), pattern, record_error)) if is_glob else [pattern]
        if not paths and len(state.errors) == error_count:
            state.missing.append(f"no file matches {pattern}")
        for path in paths:
            try:
                file_stat = path.stat()
            except FileNotFoundError:
                state.missing += [] if is_glob else [f"{path} does not exist"]
            except OSError as error:
                record_error(path, error)
            else:
                if stat.S_ISREG(file_stat.st_mode):
                    files.setdefault((file_stat.st_dev, file_stat.st_ino), (path, file_stat))
                elif not is_glob:
                    state.errors.append(f"{path} is not a file; for a directory, use {path}/*.log")
    if len(files) > MAX_FILES:
        state.errors.append(f"path matches {len(files):,} files; the limit is {MAX_FILES:,}")
        return {}
    return dict(files.values())


def locate_positions(
    cursor: LogCursor, matched_files: FileStats, from_end: bool, state: LogReadState
) -> tuple[list[tuple[FilePosition, os.stat_result]], list[FilePosition]]:
    """Return the read position in each file, oldest first, and the positions whose files are missing.

    Raises `SeekIncompleteError` if a compressed file could not be compared before the probe's deadline.
    """
    paths = (Path(position.path) for position in cursor.positions)
    unclaimed = _stat_files(path for path in paths if path not in matched_files) | matched_files
    located: list[tuple[FilePosition, os.stat_result]] = []

    def claim_file(position: FilePosition, path: Path) -> None:
        file_stat = unclaimed.pop(path)
        position = position.model_copy(update={"path": str(path), "inode": file_stat.st_ino})
        located.append((position, file_stat))

    def claim_by_inode(positions: Iterable[FilePosition]) -> list[FilePosition]:
        paths = {file_stat.st_ino: path for path, file_stat in unclaimed.items()}
        lost: list[FilePosition] = []
        for position in positions:
            path = Path(position.path)
            if path not in unclaimed or unclaimed[path].st_ino != position.inode:
                path = paths.get(position.inode)
            if (
                path
                and path in unclaimed
                and _matches_content(path, unclaimed[path], position, state, default=True)
            ):
                claim_file(position, path)
            else:
                lost.append(position)
        return lost

    lost = claim_by_inode(cursor.positions)
    # An empty file may have been filled, copied and truncated since, so a new mtime counts as a rotation.
    emptied = [item for item, info in located if not item.offset and item.changed_ns != info.st_mtime_ns]
    origins = _OriginIndex({Path(item.origin) for item in (*lost, *emptied)})
    if origins.paths:
        known_inodes = {info.st_ino for _, info in (*located, *unclaimed.items())}
        siblings = _find_rotated_siblings(origins, {item.inode for item in lost})
        unclaimed |= {path: info for path, info in siblings.items() if info.st_ino not in known_inodes}
        lost = claim_by_inode(lost)

    rotations = defaultdict[Path, list[Path]](list)
    for path in unclaimed:
        for origin in origins.find_origins(path):
            rotations[origin].append(path)

    def find_copy(position: FilePosition) -> Path | None:
        related = [
            path for path in (Path(position.path), *rotations[Path(position.origin)]) if path in unclaimed
        ]
        # The copy is most likely the oldest file that is not older than the last read.
        ages = {path: unclaimed[path].st_mtime_ns - position.changed_ns for path in related}
        related.sort(key=lambda path: (path != Path(position.path), ages[path] < 0, abs(ages[path])))
        return next(
            (path for path in related if _matches_content(path, unclaimed[path], position, state)), None
        )

    missing: list[FilePosition] = []
    inaccessible: list[FilePosition] = []
    for position in lost:
        is_recent = time.time_ns() - position.changed_ns < 30 * FOLLOW_TIMEOUT_NS
        if position.offset and position.fingerprint and (copy := find_copy(position)):
            claim_file(position.model_copy(update={"finished": None}), copy)
        elif not from_end and _is_inaccessible(Path(position.path)):
            inaccessible.append(position)
        elif is_recent and not os.path.lexists(position.origin):
            missing.append(position)  # its file system may be remounted

    followed = defaultdict[Path, list[FilePosition]](list)
    for position, _ in located if unclaimed else ():
        if position.offset:
            followed[Path(position.origin)].append(position)
    followed_origins = _OriginIndex(set(followed))

    def has_read_content(path: Path, file_stat: os.stat_result, origin: Path) -> bool:
        """Return whether `path` is an old rotation of `origin`, or a copy of a followed file."""
        if origin != path and file_stat.st_mtime_ns <= cursor.newest_ns:
            return True
        originals = (item for other in followed_origins.find_origins(path) for item in followed[other])
        return any(_matches_content(path, file_stat, item, state) for item in originals)

    for path, file_stat in list(unclaimed.items()):
        origin = next(iter(origins.find_origins(path)), path)
        if not from_end and _is_being_compressed(path, file_stat) and path.with_suffix("") != origin:
            continue
        start = FilePosition(path=str(path), origin=str(origin), inode=file_stat.st_ino)
        if path in matched_files:
            skip_content = from_end or has_read_content(path, file_stat, origin)
            claim_file(_get_end_position(start, file_stat) if skip_content else start, path)
        elif origin != path and not has_read_content(path, file_stat, origin):
            claim_file(start, path)  # it was written and rotated between two probes
    located.sort(key=lambda item: item[1].st_mtime_ns)
    return located, inaccessible + missing[-_MAX_MISSING_FILES:]


class _OriginIndex:
    """Finds the origins of a rotated file in a time that is independent of the number of origins."""

    def __init__(self, paths: set[Path]) -> None:
        self.paths = paths
        self._by_name = {(path.parent, path.name): path for path in paths}

    def find_origins(self, path: Path) -> list[Path]:
        """Return the origins of a name like `app.log.1`, `app.1.log` or `app.log-20270104.gz`."""
        directory = path.parent
        origins = (self._by_name.get((directory, name)) for name in _iter_original_names(path))
        return [origin for origin in origins if origin and origin != path] if self.paths else []


def _matches_content(
    path: Path, info: os.stat_result, position: FilePosition, state: LogReadState, default: bool = False
) -> bool:
    """Return whether `path` has the content read up to `position`, or `default` if it is unreadable."""
    if position.inode == info.st_ino and position.finished == (info.st_size, info.st_mtime_ns):
        return True
    if position.offset > info.st_size and not is_compressed(path):
        return False
    fingerprint = state.streams.get_fingerprint(path, info, position.offset, state.deadline)
    return default if fingerprint is None else position.fingerprint in ("", fingerprint)


def _is_being_compressed(path: Path, file_stat: os.stat_result) -> bool:
    """Return whether `path` is a compressor's incomplete output, whose input still exists."""
    is_recent = time.time() - file_stat.st_mtime < _MAX_COMPRESSION_IDLE_S
    return is_compressed(path) and is_recent and os.path.lexists(path.with_suffix(""))


def _is_inaccessible(path: Path) -> bool:
    """Return whether an error hides whether `path` exists."""
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _get_end_position(start: FilePosition, file_stat: os.stat_result) -> FilePosition:
    """Return the position after the file's last complete line."""
    path, size = Path(start.path), file_stat.st_size
    changes: dict[str, object] = {"changed_ns": file_stat.st_mtime_ns}
    if is_compressed(path):
        return start.model_copy(update=changes | {"finished": (size, file_stat.st_mtime_ns)})
    changes["offset"] = size
    with suppress(OSError), open_log(path) as stream:  # the subsequent read reports the error
        stream.seek(max(size - MAX_LINE_BYTES, 0))
        tail = stream.read(min(size, MAX_LINE_BYTES))
        partial_length = len(tail) - tail.rfind(b"\n") - 1
        # An unterminated last line that is not recent is skipped like the rest.
        is_recent = partial_length < MAX_LINE_BYTES and time.time() - file_stat.st_mtime < 60
        offset = size - partial_length if is_recent else size
        changes.update(offset=offset, fingerprint=compute_fingerprint(stream, offset))
        changes["in_long_line"] = partial_length == MAX_LINE_BYTES
    return start.model_copy(update=changes)


def _iter_original_names(path: Path) -> Iterator[str]:
    """Yield each name that results from removing a rotation mark from the name of `path`."""
    for name in (path.name, path.stem) if is_compressed(path) else (path.name,):
        stem_end = name.rfind(".")
        for separator in _NAME_SEPARATOR.finditer(name):
            start = separator.start()
            if _TRAILING_MARK.fullmatch(name, start):
                yield name[:start]
            if start < stem_end and _INNER_MARK.fullmatch(name, start, stem_end):
                yield name[:start] + name[stem_end:]


def _find_rotated_siblings(origins: _OriginIndex, inodes: set[int]) -> FileStats:
    """Return the siblings of `origins` that have a rotated name or one of `inodes`."""
    paths: list[Path] = []
    for directory in {path.parent for origin in origins.paths for path in (origin, origin.resolve())}:
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                path = Path(entry.path)
                if entry.inode() in inodes or origins.find_origins(path):
                    paths.append(path)
    return _stat_files(paths)


def _stat_files(paths: Iterable[Path]) -> FileStats:
    files: FileStats = {}
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((file_stat := path.stat()).st_mode):
                files[path] = file_stat
    return files

"""Glob expansion that reports unreadable directories and terminates on symlink cycles, unlike `glob`."""

import errno
import glob
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

_NO_MATCH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_RECOVERY_DIRECTORY = "lost+found"
"""Exists at the root of many file systems, and only root can read it."""


def iter_glob(root: Path, pattern: Path, on_error: Callable[[Path, OSError], object]) -> Iterator[Path]:
    """Yield the paths that match `pattern`, which may be relative to `root`. `**` is recursive."""
    parts = (*pattern.parts, "*") if pattern.name == "**" else pattern.parts
    pending = [(root, 0)]
    visited: set[tuple[int, int, int]] = set()
    while pending:
        path, index = pending.pop()
        try:
            if index == len(parts):
                path.lstat()
                yield path
            elif not glob.has_magic(parts[index]):
                pending.append((path / parts[index], index + 1))
            elif parts[index] != "**":
                pending += ((child, index + 1) for child in _list_matches(path, parts[index]))
            elif (key := ((path_stat := path.stat()).st_dev, path_stat.st_ino, index)) not in visited:
                visited.add(key)
                pending += ((child, index) for child in _list_matches(path, "*", directories_only=True))
                pending.append((path, index + 1))
        except OSError as error:
            if error.errno not in _NO_MATCH_ERRNOS:
                on_error(path, error)


def _list_matches(directory: Path, pattern: str, directories_only: bool = False) -> list[Path]:
    """Return the matching entries in descending order. As in a shell, `*` matches no leading dot."""
    with os.scandir(directory) as entries:
        names = [
            entry.name
            for entry in entries
            if fnmatchcase(entry.name, pattern)
            and (pattern.startswith(".") or not entry.name.startswith("."))
            and entry.name != _RECOVERY_DIRECTORY
            and (not directories_only or entry.is_symlink() or entry.is_dir())
        ]
    return [directory / name for name in sorted(names, reverse=True)]

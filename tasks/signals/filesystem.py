"""Reads the watch directories. Only names and metadata are read, never file contents."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...models.signals.file_changes import FileVersion
from ...models.signals.masked_paths import extract_name_hash, hash_name

_INT63_MASK = 2**63 - 1


class FileStat(NamedTuple):
    version: FileVersion | None
    """None if the path is not a regular file."""
    changed_at: float = 0.0
    """The ctime: when it was last written or renamed. Unlike the mtime, a program cannot set it back."""


def stat_file(path: str) -> FileStat | None:
    """Return None if the state of `path` is unknown, which must not be treated as a deletion."""
    try:
        result = os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        return FileStat(None)
    except OSError:
        return None
    if not stat.S_ISREG(result.st_mode):
        return FileStat(None)
    version = FileVersion(result.st_size, result.st_mtime_ns & _INT63_MASK, result.st_ino & _INT63_MASK)
    return FileStat(version, result.st_ctime)


def walk_files(
    top: str,
    is_watched: Callable[[str], bool],
    on_directory: Callable[[str], None],
    on_error: Callable[[str, OSError], None],
) -> Iterator[str | None]:
    """Yield each regular file under `top`, and None for other entries, so the caller can pause anywhere.

    `on_directory` runs before listing, so a watch that it adds misses nothing. Symlinks are not followed.
    """
    directories = [top]
    while directories:
        directory = directories.pop()
        yield None
        try:
            with os.scandir(directory) as entries:
                on_directory(directory)
                for entry in entries:
                    is_included = is_watched(entry.path)
                    if is_included and entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
                    yield entry.path if is_included and entry.is_file(follow_symlinks=False) else None
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError as error:
            on_error(directory, error)


def list_names(directory: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(directory)  # noqa: PTH208 (a Path for each entry would cost ten times as much)
    return []


def resolve_masked_path(masked_path: str) -> str:
    """Return the path on disk that masks to `masked_path`, or `masked_path` if there is none."""
    if not any(map(extract_name_hash, masked_path.split("/"))):
        return masked_path
    path = Path("/")
    for name in masked_path.split("/"):
        siblings = list_names(path) if (name_hash := extract_name_hash(name)) else []
        path /= next((sibling for sibling in siblings if hash_name(sibling) == name_hash), name)
    return str(path)

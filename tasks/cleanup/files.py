"""Measures and deletes the files of a cache, without following symlinks or crossing mount points."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...models.common.base import PulseError
from .caches import CacheDirectory, CacheType

MAX_FILES = 5_000_000
MAX_DEPTH = 100


class CacheFile(NamedTuple):
    path: str
    """Relative to the cache root."""
    directory_fd: int
    """The open parent directory, so that replacing it with a symlink cannot redirect a deletion."""
    name: str
    stat_result: os.stat_result

    @property
    def size(self) -> int:
        return self.stat_result.st_blocks * 512

    def is_unused_since(self, cutoff: float) -> bool:
        # Reading a symlink updates its atime, and the scan reads every symlink.
        accessed_at = self.stat_result.st_atime if stat.S_ISREG(self.stat_result.st_mode) else 0
        return max(accessed_at, self.stat_result.st_mtime) < cutoff


@dataclass
class CacheUsage:
    kind: CacheType
    size: int = 0
    unused_by_part: dict[str, int] = field(default_factory=dict[str, int])
    """The bytes in unused files, by part."""
    recent_parts: set[str] = field(default_factory=set[str])
    """The parts that contain a recently used file."""
    has_external_link: bool = False
    """Whether the cache has an outward symlink or a mount point, which the tool's command might follow."""

    @property
    def unused(self) -> int:
        """The unused bytes. A browser build with any recent file counts as used: it needs all its files."""
        needed = self.recent_parts if self.kind.deletion_unit == "part" else ()
        return sum(size for part, size in self.unused_by_part.items() if part not in needed)

    @property
    def deletable_parts(self) -> set[str]:
        if self.kind.deletion_unit == "file":
            return set(self.unused_by_part)
        if self.kind.deletion_unit == "whole" and self.recent_parts:
            return set()
        return self.unused_by_part.keys() - self.recent_parts


def scan_cache(cache: CacheDirectory, cutoff: float) -> CacheUsage:
    usage, root = CacheUsage(cache.kind), cache.path.resolve()
    for index, entry in enumerate(_walk_directory(root)):
        if index >= MAX_FILES:
            raise PulseError(f"it holds more than {MAX_FILES:,} files")
        if stat.S_ISLNK(entry.stat_result.st_mode):
            usage.has_external_link |= not Path(os.path.realpath(root / entry.path)).is_relative_to(root)
        elif stat.S_ISDIR(entry.stat_result.st_mode):
            usage.has_external_link |= os.path.ismount(root / entry.path)
        else:
            usage.size += entry.size
            if part := cache.kind.get_part(entry.path):
                if entry.is_unused_since(cutoff):
                    usage.unused_by_part[part] = usage.unused_by_part.get(part, 0) + entry.size
                else:
                    usage.recent_parts.add(part)
    return usage


def delete_unused(cache: CacheDirectory, parts: set[str], cutoff: float) -> None:
    """Delete the unused files in `parts`. Delete a symlink only with its entire part, never its target."""
    is_whole_part = cache.kind.deletion_unit != "file"
    for entry in _walk_directory(cache.path.resolve()):
        if cache.kind.get_part(entry.path) not in parts:
            continue
        if stat.S_ISDIR(entry.stat_result.st_mode):
            if is_whole_part:
                with suppress(OSError):  # it contains a file that was just used, or is a mount point
                    os.rmdir(entry.name, dir_fd=entry.directory_fd)
        elif is_whole_part if stat.S_ISLNK(entry.stat_result.st_mode) else entry.is_unused_since(cutoff):
            with suppress(FileNotFoundError):
                os.unlink(entry.name, dir_fd=entry.directory_fd)


def _walk_directory(path: Path | str, parent_fd: int | None = None, prefix: str = "") -> Iterator[CacheFile]:
    """Yield the entries below `path` in post-order. Unlike `os.fwalk`, it builds no list of names."""
    if prefix.count("/") > MAX_DEPTH:
        raise PulseError(f"it is more than {MAX_DEPTH} folders deep")
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        device = os.fstat(descriptor).st_dev
        with os.scandir(descriptor) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # the tool may delete files concurrently
                    stat_result = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(stat_result.st_mode) and stat_result.st_dev == device:
                        yield from _walk_directory(entry.name, descriptor, f"{prefix}{entry.name}/")
                    yield CacheFile(prefix + entry.name, descriptor, entry.name, stat_result)
    finally:
        os.close(descriptor)

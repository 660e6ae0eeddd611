"""Derives file changes by comparing known and current file versions."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .event import DeltaType, SignalEvent


class FileVersion(NamedTuple):
    """Identifies one version of a file. A move preserves all three fields."""

    size: int
    modified_ns: int
    inode: int


class FileChange(NamedTuple):
    path: str
    before: FileVersion | None
    after: FileVersion | None
    moved_from: str = ""

    @property
    def delta(self) -> DeltaType | None:
        """None if only the inode changed, as it does on some file systems after a mount."""
        if self.moved_from:
            return "moved"
        if not self.after:
            return "deleted"
        if not self.before:
            return "created"
        before, after = self.before, self.after
        return None if (before.size, before.modified_ns) == (after.size, after.modified_ns) else "modified"

    def to_signal(self, timestamp: float) -> SignalEvent | None:
        if not (delta := self.delta) or not (version := self.after or self.before):
            return None
        size_before = self.before.size if self.before else None
        return SignalEvent.from_file(
            self.path, delta, version.size, timestamp, size_before=size_before, moved_from=self.moved_from
        )


def diff_files(
    known: Mapping[str, FileVersion],
    current: Mapping[str, FileVersion | None],
    missing: Mapping[FileVersion, str],
) -> Iterator[FileChange]:
    """Yield the changes from `known` to `current`. A version in `missing` that has a new path has moved."""
    origins = dict(missing)
    changed = {path: version for path, version in current.items() if version != known.get(path)}
    moves = {path: origins.pop(item) for path, item in changed.items() if item and item in origins}
    move_sources = set(moves.values())
    for path, version in changed.items():
        if path not in move_sources:
            yield FileChange(path, known.get(path), version, moves.get(path, ""))

"""Compares files with their known versions, and commits the new versions together with the signals."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

from ...models.common.times import get_utc_now
from ...models.signals.debounce import DEBOUNCE_S, FileEvent
from ...models.signals.file_changes import FileVersion, diff_files
from ...models.signals.masked_paths import mask_path
from ...store.signals import files
from ..pool import list_remote_modules
from ..runtime.context import Runtime
from . import filesystem, ingest
from .filesystem import FileStat
from .roots import RootRegistry
from .scan_queue import ScanQueue

MAX_MOVE_CANDIDATES = 2000
"""Bounds the search for the sources of moves, since any number of hard links can share an inode."""
type _DownloadFinder = Callable[[Path], set[tuple[str, str]]]


class ChangeDetector:
    def __init__(self, runtime: Runtime, roots: RootRegistry, scan_queue: ScanQueue) -> None:
        self._runtime, self._roots, self._scan_queue = runtime, roots, scan_queue

    def detect_changes(self, paths: Mapping[str, FileEvent | None]) -> None:
        """Examine `paths`, which maps each path to its last event, or to None if a scan found it."""
        stats = self._stat_files(paths)
        names = {path: mask_path(path) for path in stats}
        with self._runtime.store.read_transaction() as db:
            known = files.get_versions(db, names.values(), self._runtime.host)
        current: dict[str, FileVersion | None] = {}
        baseline: set[str] = set()
        find_downloads = cache(_find_partial_downloads)
        for path, file_stat in stats.items():
            name = names[path]
            if file_stat.version == known.get(name) or self._scan_queue.is_pending(path):
                continue
            if self._is_baseline(path, file_stat):
                baseline.add(name)
            elif not self._is_finished(path, file_stat, paths[path], find_downloads):
                continue
            current[name] = file_stat.version
        if current:
            self._commit_changes(known, current, baseline)

    def _stat_files(self, paths: Iterable[str]) -> dict[str, FileStat]:
        is_watched = self._roots.contains_path
        stats = {path: filesystem.stat_file(path) if is_watched(path) else FileStat(None) for path in paths}
        # A file in an unavailable root, such as an unmounted disk, does not count as deleted.
        unavailable = [root.watch_root for root in self._roots.all if not root.read_identity()]
        return {
            path: file_stat
            for path, file_stat in stats.items()
            if file_stat and (file_stat.version or not any(root.contains_path(path) for root in unavailable))
        }

    def _is_baseline(self, path: str, file_stat: FileStat) -> bool:
        """Return whether the file predates the watching of its roots, or is no longer watched."""
        roots = self._roots.find_containing(path)
        return all(root.new_since and file_stat.changed_at < root.new_since for root in roots)

    def _is_finished(
        self, path: str, file_stat: FileStat, event: FileEvent | None, find_downloads: _DownloadFinder
    ) -> bool:
        """Return whether the file is completely written. If not, it is examined again later."""
        if not file_stat.version:
            return True
        if event is None and 0 <= time.time() - file_stat.changed_at < DEBOUNCE_S[FileEvent.CHANGED]:
            self._scan_queue.reschedule_file(path, FileEvent.CHANGED)
            return False
        if file_stat.version.size:
            return True
        if event is FileEvent.OPENED:
            self._scan_queue.reschedule_file(path, FileEvent.OPENED, FileEvent.WRITTEN)
            return False
        # Firefox reserves a download's name with an empty file, and renames the complete file over it.
        file = Path(path)
        return _get_stem_and_suffix(file.name) not in find_downloads(file.parent)

    def _commit_changes(
        self, known: dict[str, FileVersion], current: dict[str, FileVersion | None], baseline: set[str]
    ) -> None:
        now, versions = get_utc_now(), dict(current)
        changes = list(diff_files(known, current, self._find_move_sources(current)))
        versions |= {change.moved_from: None for change in changes if change.moved_from}
        candidates = (change.to_signal(now.timestamp()) for change in changes if change.path not in baseline)
        signals = [signal for signal in candidates if signal]
        runtime = self._runtime
        with runtime.store.write_transaction() as db:
            files.save_versions(db, versions, runtime.host)
            if signals:
                ingest.enqueue_signals(db, runtime.resolved, signals, now, list_remote_modules(runtime))

    def _find_move_sources(self, current: dict[str, FileVersion | None]) -> dict[FileVersion, str]:
        versions = {version for version in current.values() if version}
        inodes = [version.inode for version in versions]
        with self._runtime.store.read_transaction() as db:
            same_inode = files.find_by_inodes(db, inodes, MAX_MOVE_CANDIDATES, self._runtime.host)
        candidates = (name for name, item in same_inode.items() if item in versions and not current.get(name))
        stats = {name: filesystem.stat_file(filesystem.resolve_masked_path(name)) for name in candidates}
        return {same_inode[name]: name for name, file_stat in stats.items() if file_stat == FileStat(None)}


def _find_partial_downloads(directory: Path) -> set[tuple[str, str]]:
    names = (name for name in filesystem.list_names(directory) if name.endswith(".part"))
    return {_get_stem_and_suffix(name.removesuffix(".part")) for name in names}


def _get_stem_and_suffix(name: str) -> tuple[str, str]:
    """Drop the middle of `name`, where Firefox inserts a random string: report.x7Kq_2Lm.pdf.part."""
    return name.partition(".")[0], name.rpartition(".")[2]

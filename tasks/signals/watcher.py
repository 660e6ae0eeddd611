"""Turns changes in the watch directories into signals, in small batches."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from time import monotonic

from ...models.common.times import get_utc_now
from ...models.signals.debounce import DEBOUNCE_S, FileEvent
from ...models.signals.masked_paths import mask_path
from ...models.signals.watch_roots import is_subpath
from ...store.signals import files
from ..config.resolved_config import ResolvedConfig
from ..pool import list_remote_modules
from ..runtime.context import Runtime
from . import diagnostics, filesystem
from .change_detector import ChangeDetector
from .filesystem import FileStat, stat_file
from .roots import RootRegistry, RootState, list_watch_roots
from .scan_queue import MAX_DIRECTORIES, ScanQueue
lazy from .notifiers import FileNotifier, open_notifier

BATCH_SIZE = 200
"""Files per transaction."""
BATCH_PAUSE_S = 0.01
"""Between batches, so that other writers can take the database lock."""
IDLE_INTERVAL_S = 1.0
POLL_INTERVAL_S = 60.0
"""The scan interval of directories that produce no events."""


class FileWatcher:
    """Scans a directory in two phases: a walk finds existing files, and a deletion scan finds missing ones.

    Deletions wait until all walks have finished, so that a moved file is first seen at its new path.
    """

    def __init__(self, runtime: Runtime, wake: Callable[[], None]) -> None:
        self._runtime = runtime
        self._roots = RootRegistry(runtime.store, runtime.host)
        self._scan_queue = ScanQueue(self._roots.contains_path, wake)
        self._detector = ChangeDetector(runtime, self._roots, self._scan_queue)
        self._notifier: FileNotifier | None = None
        self._applied_config: ResolvedConfig | None = None
        self._walk: Iterator[str | None] = iter(())
        self._deletion_scans: dict[str, float] = {}
        """The due time of each directory's deletion scan."""
        self._deletion_cursor = ""
        """The last path that the first deletion scan has checked."""
        self._watch_errors: dict[str, str] = {}
        """For each watch directory, why a part of it has no watch."""
        self._unreadable: dict[str, str] = {}
        self._reported: list[str] | None = None
        self._poll_at = monotonic() + POLL_INTERVAL_S

    def apply_config(self) -> None:
        if (resolved := self._runtime.resolved) is self._applied_config:
            return
        desired = list_watch_roots(resolved, list_remote_modules(self._runtime))
        if self._applied_config is None or desired != [root.watch_root for root in self._roots.all]:
            self.close()
            self._walk, self._watch_errors, self._unreadable = iter(()), {}, {}
            self._deletion_scans |= dict.fromkeys(self._roots.replace_roots(desired), 0.0)
        self._applied_config = resolved

    def run_iteration(self) -> float:
        """Process one batch, and return the seconds until the next is due."""
        try:
            self.apply_config()
            self._check_roots()
            busy = self._process_changes() or self._process_deletions()
            self._report_problems()
        except Exception:
            self._applied_config = None  # the batch is lost, so reinitialize and find it again on disk
            raise
        max_sleep_s = IDLE_INTERVAL_S / 4 if self._deletion_scans else IDLE_INTERVAL_S
        return BATCH_PAUSE_S if busy else self._scan_queue.schedule_wakeup(max_sleep_s)

    def close(self) -> None:
        if self._notifier:
            self._notifier.close()
        self._notifier = None

    def _check_roots(self) -> None:
        if is_poll_due := monotonic() >= self._poll_at:
            self._poll_at = monotonic() + POLL_INTERVAL_S
        for root in self._roots.all:
            directory = root.watch_root.directory
            if (identity := root.read_identity()) != root.identity:
                self._roots.update_identity(root, identity)
                if self._notifier:
                    self._notifier.remove_watch(directory)
                self._scan_queue.on_directory_event(directory)
            elif is_poll_due and (root.is_remote or directory in self._watch_errors):
                self._scan_queue.on_directory_event(directory)
            elif not identity and not os.path.lexists(directory):
                self._roots.finish_initial_scan(root)  # if it is created later, all its files are new
        for directory in self._unreadable if is_poll_due else ():
            self._scan_queue.on_directory_event(directory)

    def _process_changes(self) -> bool:
        if due_files := self._scan_queue.pop_files(BATCH_SIZE, removed=False):
            self._detector.detect_changes(due_files)
        walked = list(islice(self._walk, BATCH_SIZE))
        if paths := [path for path in walked if path]:
            self._detector.detect_changes(dict.fromkeys(paths))
        if not walked and (directory := self._scan_queue.pop_directory()):
            self._walk = self._walk_below(directory)
            return True
        return bool(walked) or len(due_files) == BATCH_SIZE

    def _process_deletions(self) -> bool:
        if self._scan_queue.has_pending_rescan:
            return False
        if removed := self._scan_queue.pop_files(BATCH_SIZE, removed=True):
            self._detector.detect_changes(removed)
        directory, due_at = next(iter(self._deletion_scans.items()), ("", 0.0))
        if not directory or due_at > monotonic():
            return bool(removed)
        with self._runtime.store.read_transaction() as db:
            cursor, host = self._deletion_cursor, self._runtime.host
            page = files.list_paths_below(db, mask_path(directory), cursor, BATCH_SIZE, host)
        paths, is_watched = map(filesystem.resolve_masked_path, page), self._roots.contains_path
        if missing := [path for path in paths if not is_watched(path) or stat_file(path) == FileStat(None)]:
            self._detector.detect_changes(dict.fromkeys(missing))
        self._deletion_cursor = page[-1] if len(page) == BATCH_SIZE else ""
        if not self._deletion_cursor:
            del self._deletion_scans[directory]
        return True

    def _walk_below(self, directory: str) -> Iterator[str | None]:
        """Walk `directory` and then the other pending directories, so that small ones share a batch."""
        while directory:
            roots = [root for root in self._roots.all if is_subpath(root.watch_root.directory, directory)]
            is_root = any(root.watch_root.directory == directory for root in roots)
            if not is_root and self._roots.contains_path(directory):
                yield from self._walk_directory(directory, follow_symlink=False)
            for root in roots:
                yield from self._walk_root(root)
            directory = self._scan_queue.pop_directory()

    def _walk_root(self, root: RootState) -> Iterator[str | None]:
        directory = root.watch_root.directory
        self._watch_errors.pop(directory, None)
        if not root.watch_root.contains_path(directory):
            return
        if not root.read_identity():
            root.identity = None  # a new directory may reuse the inode
            return
        yield from self._walk_directory(directory, follow_symlink=True)
        if root.new_since and directory not in self._unreadable:
            yield from [None] * BATCH_SIZE  # pads the batch, so that the last files are committed first
            self._roots.finish_initial_scan(root)

    def _walk_directory(self, directory: str, *, follow_symlink: bool) -> Iterator[str | None]:
        for path in [path for path in self._unreadable if is_subpath(path, directory)]:
            del self._unreadable[path]
        if follow_symlink or not os.path.islink(directory):  # noqa: PTH114 (Path raises PermissionError)
            is_watched = self._roots.contains_path
            yield from filesystem.walk_files(directory, is_watched, self._add_watch, self._record_unreadable)
        if len(self._deletion_scans) >= MAX_DIRECTORIES:
            directory = os.path.commonpath([self._deletion_scans.popitem()[0], directory])
        if directory == next(iter(self._deletion_scans), ""):
            self._deletion_cursor = ""
        self._deletion_scans.pop(directory, None)  # moves it to the end of the queue
        self._deletion_scans[directory] = monotonic() + DEBOUNCE_S[FileEvent.REMOVED]

    def _add_watch(self, directory: str) -> None:
        try:
            self._notifier = self._notifier or open_notifier(self._scan_queue)
            self._notifier.add_watch(directory)
        except FileNotFoundError, NotADirectoryError:
            raise
        except OSError as error:
            for root in self._roots.find_containing(directory):
                self._watch_errors[root.watch_root.directory] = diagnostics.explain_watch_error(error)

    def _record_unreadable(self, directory: str, error: OSError) -> None:
        if len(self._unreadable) < MAX_DIRECTORIES:
            self._unreadable[directory] = error.strerror or str(error)

    def _report_problems(self) -> None:
        problems = [problem for root in self._roots.all if (problem := self._describe_problem(root))]
        if self._unreadable:
            first, other_count = min(self._unreadable), len(self._unreadable) - 1
            others = f" and {other_count:,} more" if other_count else ""
            problems.append(f"Cannot read the directory {first} ({self._unreadable[first]}){others}.")
        if problems != self._reported:
            with self._runtime.store.write_transaction() as db:
                diagnostics.record_problems(db, problems, get_utc_now(), self._runtime.host)
            self._reported = problems

    def _describe_problem(self, root: RootState) -> str:
        directory = root.watch_root.directory
        if reason := root.watch_root.get_ignore_reason(directory):
            return f"{directory} is not watched: {reason}."
        if not root.identity:
            return f"{directory} {root.describe_absence()}. It will be watched once it is available."
        if watch_error := self._watch_errors.get(directory):
            return f"Changes in {directory} may be detected up to a minute late: {watch_error}."
        return ""

"""The paths to examine. watchdog's threads add them, and the watcher's loop consumes them."""

import os
import threading
from collections.abc import Callable
from math import inf
from time import monotonic

from ...models.signals.debounce import Debouncer, FileEvent

MAX_DIRECTORIES = 1000
RESCAN_DELAY_S = 1.0


class ScanQueue:
    """A bounded queue. On overflow, the common ancestor of the dropped paths is rescanned."""

    def __init__(self, is_watched: Callable[[str], bool], wake: Callable[[], None]) -> None:
        self._is_watched, self._wake = is_watched, wake
        self._lock = threading.Lock()
        self._files = Debouncer()
        self._directories: dict[str, None] = {}
        self._rescan_path, self._rescan_at = "", inf
        self._asleep_until = 0.0

    def on_file_event(self, path: str, event: FileEvent) -> None:
        if self._is_watched(path):
            with self._lock:
                self._record_event(path, event)

    def reschedule_file(self, path: str, *events: FileEvent) -> None:
        """Requeue an unfinished file, unless a newer event for it is pending."""
        with self._lock:
            for event in () if path in self._files else events:
                self._record_event(path, event)

    def on_directory_event(self, path: str) -> None:
        if self._is_watched(path):
            with self._lock:
                if len(self._directories) < MAX_DIRECTORIES:
                    self._directories[path] = None
                    self._wake_if_earlier(0)
                else:
                    self._schedule_rescan(path)

    def on_overflow(self) -> None:
        with self._lock:
            self._schedule_rescan("/")

    def is_pending(self, path: str) -> bool:
        return path in self._files

    @property
    def has_pending_rescan(self) -> bool:
        return bool(self._rescan_path)

    def pop_files(self, limit: int, *, removed: bool) -> dict[str, FileEvent]:
        with self._lock:
            return self._files.pop_due(monotonic(), limit, removed=removed)

    def pop_directory(self) -> str:
        """Return a due directory, or "". For a rescan it may be an ancestor of the watch roots."""
        with self._lock:
            if directory := next(iter(self._directories), ""):
                del self._directories[directory]
            elif self._rescan_at <= monotonic():
                directory, self._rescan_path, self._rescan_at = self._rescan_path, "", inf
            return directory

    def schedule_wakeup(self, max_sleep_s: float) -> float:
        """Return the seconds until the next item is due. An earlier item will call `wake`."""
        with self._lock:
            now = monotonic()
            # Deletions wait for a rescan, so an overdue one must not cause a busy loop.
            files_due_at = max(self._files.get_next_due_time(), now + 0.05)
            due_at = min(files_due_at, self._rescan_at, now + max_sleep_s)
            self._asleep_until = now if self._directories else due_at
            return self._asleep_until - now

    def _record_event(self, path: str, event: FileEvent) -> None:
        if (due_at := self._files.record_event(path, event, monotonic())) is None:
            self._schedule_rescan(path.rpartition("/")[0] or "/")
        else:
            self._wake_if_earlier(due_at)

    def _schedule_rescan(self, directory: str) -> None:
        if directory != self._rescan_path:
            self._rescan_path = os.path.commonpath([self._rescan_path or directory, directory])
        self._rescan_at = min(self._rescan_at, monotonic() + RESCAN_DELAY_S)
        self._wake_if_earlier(self._rescan_at)

    def _wake_if_earlier(self, due_at: float) -> None:
        if due_at < self._asleep_until:
            self._asleep_until = 0.0
            self._wake()

"""Debounces file events, so that a save or a download is examined once.

An event determines only which path to examine and when. The change is derived later, by comparing the disk
with the known files, so no editor's sequence of renames needs a special case.
"""

import heapq
from dataclasses import dataclass
from enum import Enum, auto

MAX_PENDING_FILES = 5000
MAX_DEBOUNCE_S = 300.0
"""A file that changes continuously, such as a log, is examined at this interval."""


class FileEvent(Enum):
    OPENED = auto()
    """Created and still empty. A hard link gives the same event, and is never closed."""
    WRITTEN = auto()
    """Written to, and a close event will follow."""
    FINISHED = auto()
    """Closed, or renamed to this path."""
    CHANGED = auto()
    """Changed, and it is unknown whether more writes follow."""
    TOUCHED = auto()
    """Its mode, owner or time changed, which is an editor's last step."""
    REMOVED = auto()


DEBOUNCE_S = {
    FileEvent.OPENED: 0.5,
    FileEvent.WRITTEN: 60.0,
    FileEvent.FINISHED: 0.5,
    FileEvent.TOUCHED: 0.5,
    FileEvent.CHANGED: 1.0,
    FileEvent.REMOVED: 2.0,  # longer than FINISHED and CHANGED, so that a move's destination is seen first
}


@dataclass(slots=True)
class _PendingFile:
    first_event_at: float
    is_new: bool
    last_event: FileEvent = FileEvent.CHANGED
    due_at: float = 0.0


class Debouncer:
    """The files that have pending events. Times are seconds on a monotonic clock."""

    def __init__(self, capacity: int = MAX_PENDING_FILES) -> None:
        self._capacity = capacity
        self._pending: dict[str, _PendingFile] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._pending

    def record_event(self, path: str, event: FileEvent, now: float) -> float | None:
        """Return when the file is due, or None if the debouncer is at capacity."""
        if not (pending := self._pending.get(path)):
            if len(self._pending) >= self._capacity:
                return None
            pending = self._pending[path] = _PendingFile(now, is_new=event is FileEvent.OPENED)
        if event is FileEvent.TOUCHED and pending.last_event in (FileEvent.OPENED, FileEvent.WRITTEN):
            event = pending.last_event  # still open
        pending.last_event, pending.due_at = event, now + DEBOUNCE_S[event]
        if event is FileEvent.WRITTEN and not pending.is_new:
            pending.due_at = min(pending.due_at, pending.first_event_at + MAX_DEBOUNCE_S)
        elif event is not FileEvent.WRITTEN and now > pending.first_event_at + MAX_DEBOUNCE_S:
            pending.due_at = now
        return pending.due_at

    def pop_due(self, now: float, limit: int, *, removed: bool) -> dict[str, FileEvent]:
        """Pop up to `limit` due files, earliest first: deleted ones if `removed`, else the others."""
        due_files = (
            (pending.due_at, path)
            for path, pending in self._pending.items()
            if pending.due_at <= now and (pending.last_event is FileEvent.REMOVED) == removed
        )
        return {path: self._pending.pop(path).last_event for _, path in heapq.nsmallest(limit, due_files)}

    def get_next_due_time(self) -> float:
        return min((pending.due_at for pending in self._pending.values()), default=float("inf"))

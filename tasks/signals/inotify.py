"""The Linux notifier. It uses watchdog's inotify layer directly, because watchdog's observer would add a
watch for every directory of `node_modules`, and only logs a warning at the watch limit.
"""

import os
import threading
from bisect import bisect_left, insort
from dataclasses import dataclass

from watchdog.observers.inotify_c import CallbackId, InotifyEvent, InotifyFD, Mask, WatchDescriptor
from watchdog.observers.inotify_c import InotifyConstants as In

from ...models.signals.debounce import FileEvent
from .notifiers import FileEventListener

_EVENT_TYPES: dict[int, FileEvent] = {
    In.IN_CREATE: FileEvent.OPENED,
    In.IN_MODIFY: FileEvent.WRITTEN,
    In.IN_CLOSE_WRITE: FileEvent.FINISHED,
    In.IN_MOVED_TO: FileEvent.FINISHED,
    In.IN_ATTRIB: FileEvent.TOUCHED,
    In.IN_MOVED_FROM: FileEvent.REMOVED,
    In.IN_DELETE: FileEvent.REMOVED,
}
_MASK = Mask(sum(_EVENT_TYPES) | In.IN_ONLYDIR | In.IN_EXCL_UNLINK)


class InotifyNotifier:
    def __init__(self, listener: FileEventListener) -> None:
        self.listener = listener
        self._watches: dict[str, _DirectoryWatch] = {}
        self._sorted_keys: list[str] = []
        """The keys of `_watches`, sorted so that a subtree can be found by bisection."""
        self._lock = threading.Lock()
        self._inotify = InotifyFD()
        self._inotify.start()

    def add_watch(self, directory: str) -> None:
        # The path may now be another directory. The old watch is removed second, so that no event is lost.
        new, key = _DirectoryWatch(directory, self), _add_trailing_slash(directory)
        with self._lock:
            new.wd = self._inotify.add_callback(os.fsencode(directory), _MASK, new, new.key)
            if old := self._watches.get(key):
                self._inotify.remove_callbacks([(old.wd, old.key)])
            else:
                insort(self._sorted_keys, key)
            self._watches[key] = new

    def remove_watch(self, directory: str) -> None:
        with self._lock:
            prefix = _add_trailing_slash(directory)
            keys, end = self._sorted_keys, f"{prefix[:-1]}0"  # "0" is the character after "/"
            subtree = slice(bisect_left(keys, prefix), bisect_left(keys, end))
            removed = [self._watches.pop(path) for path in self._sorted_keys[subtree]]
            del self._sorted_keys[subtree]
            self._inotify.remove_callbacks([(watch.wd, watch.key) for watch in removed])

    def close(self) -> None:
        self._inotify.stop()
        self._inotify.join()

    def handle_lost_watch(self, watch: _DirectoryWatch) -> None:
        """Drop the watch of a directory that was deleted or unmounted."""
        with self._lock:
            if self._watches.get(key := _add_trailing_slash(watch.path)) is watch:
                del self._watches[key], self._sorted_keys[bisect_left(self._sorted_keys, key)]
        self.listener.on_directory_event(watch.path)


def _add_trailing_slash(directory: str) -> str:
    return f"{directory.rstrip('/')}/"


@dataclass(slots=True)
class _DirectoryWatch:
    """Implements watchdog's `WatchCallback`."""

    path: str
    owner: InotifyNotifier
    wd: WatchDescriptor = WatchDescriptor(-1)  # noqa: RUF009 (an int)

    @property
    def key(self) -> CallbackId:
        return CallbackId(id(self))

    def on_event(self, event: InotifyEvent) -> None:
        if not event.name:
            return
        path = _add_trailing_slash(self.path) + os.fsdecode(event.name)
        if event.is_directory:
            if event.is_moved_from:
                self.owner.remove_watch(path)  # its watches would keep reporting the old path
            self.owner.listener.on_directory_event(path)
        elif event_type := _EVENT_TYPES.get(event.mask):
            self.owner.listener.on_file_event(path, event_type)

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        self.owner.handle_lost_watch(self)

    def on_queue_overflow(self) -> None:
        self.owner.listener.on_overflow()

    def on_events_lost(self) -> None:
        """Do nothing: `on_queue_overflow` has already been called."""

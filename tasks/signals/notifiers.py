"""Receives file system events from the operating system, through watchdog."""

import sys
from typing import Protocol

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, ObservedWatch

from ...models.signals.debounce import FileEvent
from ...models.signals.watch_roots import is_subpath
lazy from .inotify import InotifyNotifier


class FileEventListener(Protocol):
    """Called on watchdog's threads."""

    def on_file_event(self, path: str, event: FileEvent) -> None: ...
    def on_directory_event(self, path: str) -> None: ...
    def on_overflow(self) -> None: ...


class FileNotifier(Protocol):
    def add_watch(self, directory: str) -> None:
        """Watch `directory`; parents are added first. Raise `OSError` at a system limit."""

    def remove_watch(self, directory: str) -> None:
        """Stop watching `directory` and its subdirectories."""

    def close(self) -> None: ...


def open_notifier(listener: FileEventListener) -> FileNotifier:
    if sys.platform == "linux":
        return InotifyNotifier(listener)
    return TreeNotifier(listener, Observer())


class TreeNotifier(events.FileSystemEventHandler):
    """For systems such as macOS, where one watch covers a tree and there are no close events."""

    def __init__(self, listener: FileEventListener, observer: BaseObserver) -> None:
        self._listener, self._observer = listener, observer
        self._trees: dict[str, ObservedWatch] = {}
        observer.start()

    def add_watch(self, directory: str) -> None:
        if not any(is_subpath(directory, tree) for tree in self._trees):
            self._trees[directory] = self._observer.schedule(self, directory, recursive=True)

    def remove_watch(self, directory: str) -> None:
        for tree in [path for path in self._trees if is_subpath(path, directory)]:
            self._observer.unschedule(self._trees.pop(tree))

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = str(event.src_path)
        match event:
            case events.DirCreatedEvent() | events.DirDeletedEvent():
                self._listener.on_directory_event(path)
            case events.DirMovedEvent():
                self._listener.on_directory_event(path)
                self._listener.on_directory_event(str(event.dest_path))
            case events.FileCreatedEvent() | events.FileModifiedEvent():
                self._listener.on_file_event(path, FileEvent.CHANGED)
            case events.FileDeletedEvent():
                self._listener.on_file_event(path, FileEvent.REMOVED)
            case events.FileMovedEvent():
                self._listener.on_file_event(path, FileEvent.REMOVED)
                self._listener.on_file_event(str(event.dest_path), FileEvent.FINISHED)
            case _:
                pass

    def on_events_lost(self, event: events.EventsLostEvent) -> None:
        self._listener.on_overflow()

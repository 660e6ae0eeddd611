"""The watch directories, with their availability and the state of their initial scan."""

import os
import stat
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

lazy import psutil

from ...models.signals.masked_paths import mask_path
from ...models.signals.watch_roots import RootRecord, WatchRoot
from ...store import Store
from ...store.signals.state import WATCH_ROOTS
from ..config.resolved_config import ResolvedConfig
from . import filesystem

_CLOCK_LAG_S = 0.02


def list_watch_roots(config: ResolvedConfig, excluded: Collection[str] = ()) -> list[WatchRoot]:
    modules = (module for name, module in config.modules.items() if name not in excluded)
    directories = [*config.watch_dirs, *(path for module in modules for path in module.watch_directories)]
    return [WatchRoot.from_directory(Path(path), config.home) for path in dict.fromkeys(directories)]


def _is_remote(directory: str) -> bool:
    """Return whether `directory` is on a file system that other hosts can change without a local event."""
    real_path = Path(os.path.realpath(directory))
    mounts = (item for item in psutil.disk_partitions(all=True) if real_path.is_relative_to(item.mountpoint))
    types = {len(mount.mountpoint): mount.fstype for mount in mounts}
    return bool(types) and types[max(types)].startswith(("nfs", "cifs", "smb", "afp", "9p", "ceph", "fuse."))


@dataclass
class RootState:
    watch_root: WatchRoot
    new_since: float | None
    """When it was first watched, until the initial scan ends. Older files produce no signal."""
    was_mounted: bool = False
    identity: tuple[int, int] | None = None
    is_remote: bool = False

    @property
    def is_mounted(self) -> bool:
        return os.path.ismount(os.path.realpath(self.watch_root.directory))

    def read_identity(self) -> tuple[int, int] | None:
        """Return the device and inode, or None if the directory is missing or an empty mount point."""
        directory = Path(self.watch_root.directory)
        try:
            result = directory.stat()
        except OSError:
            return None
        is_bare = self.was_mounted and not self.is_mounted and not filesystem.list_names(directory)
        return (result.st_dev, result.st_ino) if stat.S_ISDIR(result.st_mode) and not is_bare else None

    def describe_absence(self) -> str:
        if not os.path.lexists(self.watch_root.directory):
            return "is missing or inaccessible"
        return "is not mounted" if self.was_mounted else "is not a directory"


class RootRegistry:
    def __init__(self, store: Store, host: str | None = None) -> None:
        self._store, self._key = store, f"/{host}" if host else ""
        self.all: list[RootState] = []

    def replace_roots(self, desired: Iterable[WatchRoot]) -> list[str]:
        """Watch the `desired` roots, and return the directories that are no longer watched."""
        with self._store.read_transaction() as db:
            before = WATCH_ROOTS.get(db, self._key) or {}
        default = RootRecord(new_since=time.time())
        roots = [RootState(root, **dict(before.get(_encode_root(root), default))) for root in desired]
        if (after := _build_records(roots)) != before:
            self._save_roots(roots)
            time.sleep(_CLOCK_LAG_S)  # file timestamps come from a coarser clock, which must catch up
        self.all = roots
        removed = (os.fsdecode(name.encode("latin-1")) for name in before if name not in after)
        return [filesystem.resolve_masked_path(path) for path in removed]

    def update_identity(self, root: RootState, identity: tuple[int, int] | None) -> None:
        """Record that the root's path now refers to another directory, or to none."""
        root.identity = identity
        root.is_remote = bool(identity) and _is_remote(root.watch_root.directory)
        if identity and root.was_mounted != root.is_mounted:
            root.was_mounted = not root.was_mounted
            self._save_roots(self.all)

    def finish_initial_scan(self, root: RootState) -> None:
        if root.new_since is not None:
            root.new_since = None
            self._save_roots(self.all)

    def contains_path(self, path: str) -> bool:
        return any(root.watch_root.contains_path(path) for root in self.all)

    def find_containing(self, path: str) -> list[RootState]:
        return [root for root in self.all if root.watch_root.contains_path(path)]

    def _save_roots(self, roots: list[RootState]) -> None:
        with self._store.write_transaction() as db:
            WATCH_ROOTS.put(db, self._key, _build_records(roots))


def _build_records(roots: list[RootState]) -> dict[str, RootRecord]:
    return {
        _encode_root(root.watch_root): RootRecord(new_since=root.new_since, was_mounted=root.was_mounted)
        for root in roots
    }


def _encode_root(watch_root: WatchRoot) -> str:
    """Encode each byte of the path as one character, since JSON cannot hold a name that is not UTF-8."""
    return os.fsencode(mask_path(watch_root.directory)).decode("latin-1")

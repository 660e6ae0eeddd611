"""Explains why file changes are not detected."""

import errno
import os
from datetime import datetime
from pathlib import Path

from ...models.common.masking import mask_secrets
from ...models.signals.masked_paths import to_signal_location
from ...models.signals.watch_roots import WatchRoot
from ...store import Db, events
from ...store.signals.state import WATCH_PROBLEMS
from ..config.resolved_config import ResolvedConfig
from ..runtime.context import Runtime
from .roots import list_watch_roots

_INOTIFY_LIMITS = {
    errno.ENOSPC: ("watches", "max_user_watches", 524_288),
    errno.EMFILE: ("instances", "max_user_instances", 1024),
}


def resolve_locations(resolved: ResolvedConfig, raw_path: str | Path) -> list[str]:
    """Return the signal locations that `raw_path`, as typed by the user, may have."""
    file = _to_absolute_path(raw_path)
    paths = _map_to_watch_roots(list_watch_roots(resolved), file).values()
    return [to_signal_location(str(path)) for path in (*paths, file)]


def explain_unwatched_path(runtime: Runtime, path: str | Path) -> str:
    """Return why a change of `path` produces no signal, or "" if it does."""
    roots, reasons = list_watch_roots(runtime.resolved), list[str]()
    for root, watched in _map_to_watch_roots(roots, _to_absolute_path(path)).items():
        components = [part for part in (watched, *watched.parents) if Path(root.directory) in part.parents]
        links = [f"{part} is a symbolic link" for part in components if os.path.islink(part)]  # noqa: PTH114
        if not (reason := root.get_ignore_reason(str(watched)) or next(iter(links), "")):
            return ""
        reasons.append(f"ignored: {reason}")
    directories = ", ".join(root.directory for root in roots)
    detail = f"it is outside {directories}" if roots else "no module has watch_directories"
    return mask_secrets(reasons[0] if reasons else f"not watched: {detail}")


def _to_absolute_path(raw_path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(raw_path)))  # noqa: PTH100, PTH111 (keeps symlinks)


def _map_to_watch_roots(roots: list[WatchRoot], file: Path) -> dict[WatchRoot, Path]:
    """Return the path of `file` through each root that contains it, also if the root is a symlink."""
    real_path, paths = Path(os.path.realpath(file.parent), file.name), dict[WatchRoot, Path]()
    for root in roots:
        if file.is_relative_to(root.directory):
            paths[root] = file
        elif real_path.is_relative_to(target := os.path.realpath(root.directory)):
            paths[root] = root.directory / real_path.relative_to(target)
    return paths


def list_watch_problems(db: Db) -> list[str]:
    return [text for host_problems in WATCH_PROBLEMS.get_all(db).values() for text in host_problems]


def record_problems(db: Db, current: list[str], now: datetime, host: str | None = None) -> None:
    previous = WATCH_PROBLEMS.get(db, host or "") or []
    current = [mask_secrets(f"On {host}: {text}" if host else text) for text in current]
    for problem in current:
        if problem not in previous:
            events.add_event(db, "files.problem", "files", problem, now)
    if previous and not current:
        events.add_event(db, "files.recovered", "files", "All directories are watched again.", now)
    WATCH_PROBLEMS.put(db, host or "", current)


def explain_watch_error(error: OSError) -> str:
    if error.errno in _INOTIFY_LIMITS and "inotify" in str(error):
        resource, setting, recommended = _INOTIFY_LIMITS[error.errno]
        return (
            f"the system's limit of inotify {resource} is reached; raise it with "
            f"`sudo sysctl fs.inotify.{setting}={recommended}` or more, and persist it in /etc/sysctl.d"
        )
    return error.strerror or str(error)

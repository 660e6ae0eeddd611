"""File system scans with timeouts, which tolerate large trees and unresponsive mounts."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from heapq import heappush, heappushpop
from pathlib import Path
from stat import S_ISDIR

from ...models.checks.readings import Reading, Status
from ...models.common.paths import is_existing_path
from ...models.common.quantities import format_size
from ...models.common.times import format_duration
from ...utils.globs import iter_glob
from ...utils.threads import run_in_thread
from .base import ProbeContext

MAX_REPORT_DEPTH = 3
MAX_DIRECTORIES = 20
MAX_FILES = 8


def read_with_timeout(
    probe: ProbeContext, timeout: timedelta, target: str, read: Callable[[], Reading]
) -> Reading:
    """Run `read` with a timeout. A call on a dead mount never returns, so at most one is in progress."""
    pending = probe.saved_state.get("pending")
    if pending is None or pending.done():
        pending = probe.saved_state["pending"] = run_in_thread(read)
    try:
        return pending.result(timeout.total_seconds())
    except TimeoutError:
        message = f"{target} did not respond within {format_duration(timeout)}"
        return Reading(status=Status.ERROR, message=message, cause="no answer")


def expand_glob(probe: ProbeContext, pattern: Path) -> Iterator[Path]:
    """Yield the paths that match `pattern`. An existing path is taken literally, even with brackets.

    Raise `OSError` for an unreadable directory that could contain a match, which `glob` would skip.
    """
    path = probe.home.resolve_path(pattern)
    if is_existing_path(path):
        yield path
    else:
        expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        yield from iter_glob(probe.home.path, Path(expanded), _raise_error)


def _raise_error(path: Path, error: OSError) -> None:
    raise error


def report_disk_usage(root: Path, timeout_s: float) -> str:
    """Walk `root` like `du -x`: one device, no symlinks, hard links once. Reads only names and sizes."""
    deadline, device = time.monotonic() + timeout_s, root.stat().st_dev
    sizes, entry_counts = Counter[str](), Counter[str]()
    top_files: list[tuple[int, str]] = []
    seen_inodes: set[int] = set()
    unreadable: list[str] = []
    # Breadth first, so that a walk that times out has sampled every branch.
    queue = deque[tuple[str, tuple[str, ...]]]([(str(root), ())])
    while queue and time.monotonic() < deadline:
        directory, ancestors = queue.popleft()
        for path, stat in _iter_entries(directory, unreadable):
            if time.monotonic() >= deadline:
                queue.append((directory, ancestors))
                break
            if stat.st_dev != device or stat.st_ino in seen_inodes:
                continue
            used_bytes = stat.st_blocks * 512
            if S_ISDIR(stat.st_mode):
                queue.append((path, (*ancestors, path) if len(ancestors) < MAX_REPORT_DEPTH else ancestors))
            else:
                (heappush if len(top_files) < MAX_FILES else heappushpop)(top_files, (used_bytes, path))
                if stat.st_nlink > 1:
                    seen_inodes.add(stat.st_ino)
            for name in ancestors:
                sizes[name] += used_bytes
                entry_counts[name] += 1

    # A directory with many small files matters when inodes are exhausted.
    top_directories = dict(sizes.most_common(MAX_DIRECTORIES))
    top_directories |= {name: sizes[name] for name, _ in entry_counts.most_common(3)}
    lines = [f"Largest directories under {root}:"]
    for name, size in top_directories.items():
        lines.append(f"{format_size(size):>10}  {name} ({entry_counts[name]:,} entries)")
    lines.append("Largest files:")
    lines += [f"{format_size(size):>10}  {path}" for size, path in sorted(top_files, reverse=True)]
    if queue:
        lines.append(f"The scan timed out after {timeout_s:.2g} s, so the directory sizes are lower bounds.")
    if unreadable:
        lines.append(f"Unreadable directories: {len(unreadable):,}, such as {unreadable[0]}")
    return "\n".join(lines)


def _iter_entries(directory: str, unreadable: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                with suppress(OSError):  # deleted since it was listed
                    yield entry.path, entry.stat(follow_symlinks=False)
    except OSError:
        unreadable.append(directory)

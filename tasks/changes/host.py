"""Records the reboots and package operations of this host."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

lazy import psutil

from ...models.changes import Change, ChangeKind
from ...models.common.masking import mask_secrets
from ...models.snapshots.packages import PACKAGE_LOGS, PackageLog, PackageLogCursor, parse_package_log
from ...store import Db, changes
from ..pool import get_local_checks
from ..runtime.context import Runtime

BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")
BOOT_TIME_TOLERANCE_S = 60
MAX_PACKAGE_LOG_BYTES = 1_000_000
_FIRST_LINE_BYTES = 200


def get_host_key(runtime: Runtime) -> str:
    return f"@{runtime.host or ''}"


def scan_boot(runtime: Runtime, now: datetime) -> None:
    key, boot_id = get_host_key(runtime), _get_boot_id()
    with runtime.store.read_transaction() as db:
        previous = changes.BOOT_IDS.get(db, key)
    if previous and _is_same_boot(previous, boot_id):
        return
    booted_at = min(datetime.fromtimestamp(psutil.boot_time(), UTC), now)
    with runtime.store.write_transaction() as db:
        if previous and changes.BOOT_IDS.get(db, key) == previous:
            _add_host_change(runtime, db, Change(time=booted_at, kind=ChangeKind.REBOOT, summary="Rebooted"))
        changes.BOOT_IDS.put(db, key, boot_id)


def scan_packages(runtime: Runtime, now: datetime) -> None:
    cursors = changes.PACKAGE_CURSORS.get_group(get_host_key(runtime))
    with runtime.store.read_transaction() as db:
        stored = cursors.get_all(db)
    for name, log in PACKAGE_LOGS.items():
        previous = stored.get(name)
        try:
            cursor, change = _read_package_log(log, previous, now)
        except FileNotFoundError:
            cursor, change = previous or PackageLogCursor(), None
        except OSError:  # some distributions let only root read it
            continue
        if cursor != previous:
            with runtime.store.write_transaction() as db:
                if cursors.get(db, name) == previous:
                    cursors.put(db, name, cursor)
                    if change:
                        _add_host_change(runtime, db, change)


def _add_host_change(runtime: Runtime, db: Db, change: Change) -> None:
    """In a work pool, the change concerns only the checks of this host."""
    if runtime.host:
        summary = f"{runtime.host}: {change.summary}"
        change = change.model_copy(update={"summary": summary, "checks": tuple(get_local_checks(runtime))})
    if change.checks or not runtime.host:
        changes.add_change(db, change)


def _get_boot_id() -> str:
    """Return the kernel's boot id or, outside Linux, the boot time."""
    try:
        return BOOT_ID_FILE.read_text().strip()
    except OSError:
        return str(int(psutil.boot_time()))


def _is_same_boot(first_id: str, second_id: str) -> bool:
    if first_id.isdecimal() and second_id.isdecimal():  # a clock adjustment shifts the boot time
        return abs(int(first_id) - int(second_id)) <= BOOT_TIME_TOLERANCE_S
    return first_id == second_id


def _read_package_log(
    log: PackageLog, previous: PackageLogCursor | None, now: datetime
) -> tuple[PackageLogCursor, Change | None]:
    cursor, content = _read_new_lines(log.path, previous)
    if previous and previous.first_line and cursor.first_line != previous.first_line:
        with suppress(OSError):
            rotated_cursor, rotated_content = _read_new_lines(Path(f"{log.path}.1"), previous)
            if rotated_cursor.first_line == previous.first_line:
                content = rotated_content + content
    if not content:
        return cursor, None
    modified_at = min(datetime.fromtimestamp(log.path.stat().st_mtime, UTC), now)
    return cursor, parse_package_log(log, content.decode(errors="replace"), modified_at)


def _read_new_lines(path: Path, previous: PackageLogCursor | None) -> tuple[PackageLogCursor, bytes]:
    """Return the complete lines after `previous`. Without `previous`, start at the end."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        lines = stream.read(_FIRST_LINE_BYTES).decode(errors="replace").strip().splitlines()
        first_line = mask_secrets(lines[0]) if lines else ""
        if previous is None:
            return PackageLogCursor(first_line=first_line, offset=size), b""
        is_same_file = first_line == previous.first_line and previous.offset <= size
        start = stream.seek(max(previous.offset if is_same_file else 0, size - MAX_PACKAGE_LOG_BYTES))
        content = stream.read(size - start)
    content = content[: content.rfind(b"\n") + 1]
    return PackageLogCursor(first_line=first_line, offset=start + len(content)), content

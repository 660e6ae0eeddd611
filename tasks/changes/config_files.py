"""Records edits to the `config_files` of checks."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...models.changes import Change, ChangeKind
from ...models.common.text import format_count
from ...models.common.token_files import ensure_token
from ...models.signals.masked_paths import mask_path
from ...models.snapshots.files import (
    MAX_FILE_BYTES,
    ConfigFileVersion,
    GlobSnapshot,
    describe_edit,
    is_secret_file,
    mask_content,
)
from ...store import Db, changes
from ...utils.globs import iter_glob
from ..pool import get_local_checks
from ..runtime.context import Runtime
from .host import get_host_key

DIGEST_KEY_FILE = "changes-digest-key"
MAX_FILES = 200
"""For each entry of `config_files`."""
MAX_MATCHES = 10 * MAX_FILES
"""Includes directories."""
MAX_CHANGES_PER_SCAN = 20
_PULSE_FILE_NAMES = ("pulse.toml", "last-good.toml", "web-login", "agent-registry.json")


class _GlobUpdate(NamedTuple):
    key: str
    checks: tuple[str, ...]
    previous: GlobSnapshot | None
    snapshot: GlobSnapshot
    texts: dict[str, str | None]
    """The masked text of each file with a new version. None if it is deleted or must not be stored."""
    changes: dict[str, Change]
    """By path."""


def scan_config_files(runtime: Runtime, checks: Collection[str], now: datetime) -> None:
    """Compare the files of `checks` with their snapshots. A file with the same `stat` is not read."""
    updates = [
        update
        for pattern, names in _group_checks_by_pattern(runtime).items()
        if any(name in checks for name in names) and (update := _scan_glob(runtime, pattern, names, now))
    ]
    if not updates:
        return
    by_path: dict[str, Change] = {}
    with runtime.store.write_transaction() as db:
        for update in updates:
            if changes.GLOB_SNAPSHOTS.get(db, update.key) != update.previous:
                continue  # a concurrent scan has recorded it
            changes.GLOB_SNAPSHOTS.put(db, update.key, update.snapshot)
            _save_texts(db, update.key, update.texts)
            for path, change in update.changes.items():
                names = {*update.checks, *by_path.get(path, change).checks}
                by_path[path] = change.model_copy(update={"checks": tuple(sorted(names))})
        for change in _limit_changes(list(by_path.values())):
            changes.add_change(db, change)


def prune_snapshots(runtime: Runtime) -> None:
    """Delete this host's snapshots of the patterns that no check lists."""
    host_key = get_host_key(runtime)
    with runtime.store.read_transaction() as db:
        stored = changes.GLOB_SNAPSHOTS.get_group(host_key).get_all(db)
    used_keys = {_get_snapshot_key(runtime, pattern) for pattern in _group_checks_by_pattern(runtime)}
    for name, snapshot in stored.items():
        if (key := f"{host_key}/{name}") not in used_keys:
            with runtime.store.write_transaction() as db:
                changes.GLOB_SNAPSHOTS.delete(db, key)
                _save_texts(db, key, dict.fromkeys(snapshot.files))


def _group_checks_by_pattern(runtime: Runtime) -> dict[Path, tuple[str, ...]]:
    checks_by_pattern: dict[Path, tuple[str, ...]] = defaultdict(tuple)
    for name, check in get_local_checks(runtime).items():
        for pattern in check.config_files:
            checks_by_pattern[runtime.home.resolve_path(pattern)] += (name,)
    return checks_by_pattern


def _get_snapshot_key(runtime: Runtime, pattern: Path) -> str:
    return f"{get_host_key(runtime)}/{hashlib.blake2s(os.fsencode(pattern), digest_size=8).hexdigest()}"


def _save_texts(db: Db, key: str, texts: dict[str, str | None]) -> None:
    stored = changes.FILE_TEXTS.get_group(key)
    for path, text in texts.items():
        if text is None:
            stored.delete(db, path)
        else:
            stored.put(db, path, text)


def _scan_glob(runtime: Runtime, pattern: Path, checks: tuple[str, ...], now: datetime) -> _GlobUpdate | None:
    key = _get_snapshot_key(runtime, pattern)
    digest_key = hashlib.sha256(ensure_token(runtime.home, DIGEST_KEY_FILE).encode()).digest()
    key_id = hashlib.blake2s(digest_key, digest_size=4).hexdigest()
    with runtime.store.read_transaction() as db:
        previous = changes.GLOB_SNAPSHOTS.get(db, key)
    baseline = previous if previous and previous.key_id == key_id else None
    old_files = baseline.files if baseline else {}
    found, is_complete = _list_files(pattern)
    # An incomplete listing cannot show that a file was deleted.
    files = {} if is_complete else dict(old_files)
    texts: dict[str, str | None] = {}
    edits: dict[str, Change] = {}
    for path, file_stat in found.items():
        name = mask_path(str(path)).encode(errors="replace").decode()
        old = old_files.get(name)
        if old and old.stat == _get_stat_fields(file_stat):
            files[name] = old
        elif old or len(files) < MAX_FILES:
            files[name], text = _read_version(path, file_stat, digest_key)
            texts[name] = text
            if old or (baseline and baseline.is_complete):
                with runtime.store.read_transaction() as db:
                    old_text = changes.FILE_TEXTS.get_group(key).get(db, name) if old else ""
                time = min(datetime.fromtimestamp(file_stat.st_ctime, UTC), now)
                summary, diff = _describe_version(old, files[name], old_text, text)
                if summary:
                    edits[name] = _build_change(time, f"{name} {summary}", diff)
    for name in (previous.files.keys() - files.keys()) if previous else ():
        texts[name] = None
        if baseline:
            edits[name] = _build_change(now, f"{name} was deleted")
    snapshot = GlobSnapshot(key_id=key_id, files=files, is_complete=is_complete)
    return None if snapshot == previous else _GlobUpdate(key, checks, previous, snapshot, texts, edits)


def _list_files(pattern: Path) -> tuple[dict[Path, os.stat_result], bool]:
    """Return the regular files that match `pattern`, and whether those are all."""
    errors: list[Path] = []
    pattern = pattern / "**" if os.path.isdir(pattern) else pattern  # noqa: PTH112 (Path's can raise)
    matches = list(islice(iter_glob(Path("/"), pattern, lambda path, _: errors.append(path)), MAX_MATCHES))
    files: dict[Path, os.stat_result] = {}
    for path in matches:
        try:
            if stat.S_ISREG((file_stat := path.stat()).st_mode):
                files[path] = file_stat
        except PermissionError:
            errors.append(path)
        except OSError:  # a dangling or circular symlink
            continue
    return files, not errors and len(matches) < MAX_MATCHES and len(files) <= MAX_FILES


def _get_stat_fields(file_stat: os.stat_result) -> tuple[int, int, int, int]:
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns, file_stat.st_ino


def _read_version(
    path: Path, file_stat: os.stat_result, digest_key: bytes
) -> tuple[ConfigFileVersion, str | None]:
    """Return the version, and the masked text if it may be stored."""
    digest, text = "", None
    if file_stat.st_size <= MAX_FILE_BYTES:
        with suppress(OSError), path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
            digest = hashlib.blake2s(content, key=digest_key, digest_size=16).hexdigest()
            is_secret = any(
                is_secret_file(item) or item.name in _PULSE_FILE_NAMES for item in (path, path.resolve())
            )
            text = None if is_secret or len(content) > MAX_FILE_BYTES else mask_content(content)
    permissions = f"{stat.filemode(file_stat.st_mode)} {file_stat.st_uid}:{file_stat.st_gid}"
    return ConfigFileVersion(stat=_get_stat_fields(file_stat), permissions=permissions, digest=digest), text


def _describe_version(
    old: ConfigFileVersion | None, new: ConfigFileVersion, old_text: str | None, new_text: str | None
) -> tuple[str, str]:
    """Return the predicate of the summary, and the diff. Both are "" if the file was only touched."""
    if old and old.has_same_content(new):
        is_same = old.permissions == new.permissions
        return "" if is_same else f"has new permissions: {old.permissions} → {new.permissions}", ""
    if old_text is None or new_text is None:
        return "changed" if old else "was created", ""
    excerpt, diff = describe_edit(old_text, new_text)
    if not old:
        return "was created", diff
    return f"was edited: {excerpt or 'only masked values or whitespace differ'}", diff


def _build_change(time: datetime, summary: str, detail: str = "") -> Change:
    return Change(time=time, kind=ChangeKind.CONFIG_FILE, summary=summary, detail=detail)


def _limit_changes(edits: list[Change]) -> list[Change]:
    """Combine the changes beyond `MAX_CHANGES_PER_SCAN` into one."""
    if not (excess := edits[MAX_CHANGES_PER_SCAN:]):
        return edits
    combined = _build_change(
        max(change.time for change in excess),
        f"{format_count(len(excess), 'more configuration file')} changed",
        "\n".join(change.summary for change in excess),
    )
    checks = tuple(sorted({name for change in excess for name in change.checks}))
    return [*edits[:MAX_CHANGES_PER_SCAN], combined.model_copy(update={"checks": checks})]

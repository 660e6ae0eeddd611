"""Checks the space and inodes of each writable local device, and forecasts when it will be full."""

import os
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import BeforeValidator

from ....models.checks.disks import DiskUsage, Mount, list_local_disks
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError, coerce_to_list
from ....models.common.paths import is_directory
from ....models.common.quantities import Percent, format_size
from ....models.common.times import DAY, HOUR, MINUTE, Duration, format_duration
from ....models.metrics.anomaly import format_forecast
from ....models.metrics.forecast import estimate_time_to_full
from ....models.metrics.history import Rollup
from ....store.database.connection import StoreError
from ....store.metrics import history
from ....utils.threads import run_with_timeout
from ..base import Check, InspectionTool, ProbeContext
from ..failures import CheckFailure, build_reading, format_list, require_threshold_order
from ..filesystem import read_with_timeout, report_disk_usage

GB = 1e9
MAX_WALK_S = 5

Samples = list[tuple[datetime, float]]


class DiskCheck(Check):
    inspection_tool = InspectionTool(
        "largest_folders",
        "The largest directories and files of a disk. `part` is a mount of the check or a directory "
        "below one. Default: the fullest disk.",
    )

    every: Duration = 5 * MINUTE
    paths: Annotated[tuple[Path, ...], BeforeValidator(coerce_to_list)] = ()
    """Check only the file systems that contain these paths. Default: every writable local device."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Mount points to exclude, as paths or globs."""
    warn: Percent = 80
    """Warn above this percentage of space or inodes."""
    error: Percent = 90
    """Fail above this percentage."""
    critical: Percent = 97
    """Fail as critical at or above this percentage."""
    full_within: Duration | None = None
    """Fail if the disk is forecast to be full within this time, whatever its current usage."""

    _validate_thresholds = require_threshold_order("warn", "error", "critical")

    def run_probe(self, probe: ProbeContext) -> Reading:
        target = format_list([str(path) for path in self.paths]) or "a disk"
        return read_with_timeout(
            probe, self.timeout, target, lambda: self.evaluate_disks(probe, *self._measure_disks(probe))
        )

    def evaluate_disks(
        self, probe: ProbeContext, disks: list[DiskUsage], problems: list[CheckFailure]
    ) -> Reading:
        if not disks:
            text = "no writable local disk found; set `paths`"
            return build_reading(problems or [CheckFailure(Status.UNKNOWN, text, "no disk")], "", {}, {})
        disks = _sort_by_usage(disks)
        forecasts = _compute_forecasts(probe, disks, _load_history(probe, self.timeout / 2))
        failures = [failure for disk in disks for failure in self._list_failures(disk, forecasts[disk.mount])]
        mounts = [_build_fields(disk, forecasts[disk.mount]) for disk in disks]
        metrics = {"percent_used": float(max(disk.percent for disk in disks))}
        metrics |= {_get_metric_name(disk): round(disk.free / GB, 6) for disk in disks}
        ok_message = format_list([_format_space(disk, forecasts[disk.mount]) for disk in disks], "; ")
        return build_reading(failures + problems, ok_message, mounts[0] | {"mounts": mounts}, metrics)

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        disks = _sort_by_usage(self._measure_disks(probe)[0])
        if not disks:
            raise PulseError("this check covers no disk that can be read")
        directory = Path(part or disks[0].mount)
        roots = [Path(disk.mount).resolve() for disk in disks]
        if not directory.is_dir() or not any(_is_on_mount(root, directory.resolve()) for root in roots):
            covered = format_list([disk.mount for disk in disks])
            raise PulseError(f"{part!r} is not a directory on a disk of this check, which covers {covered}")
        return report_disk_usage(directory.resolve(), min(self.timeout.total_seconds() / 2, MAX_WALK_S))

    def _measure_disks(self, probe: ProbeContext) -> tuple[list[DiskUsage], list[CheckFailure]]:
        if not self.paths:
            return self._measure_local_disks(probe)
        by_device: dict[int, DiskUsage] = {}
        problems: list[CheckFailure] = []
        for path in map(probe.home.resolve_path, self.paths):
            try:
                usage = by_device.setdefault(path.stat().st_dev, _get_usage(str(path)))
            except OSError as error:
                problems.append(_build_read_failure(str(path), error))
            else:
                if not usage.total:
                    text = f"the file system of {path} reports no size"
                    problems.append(CheckFailure(Status.UNKNOWN, text, text))
        return list(by_device.values()), problems

    def _measure_local_disks(self, probe: ProbeContext) -> tuple[list[DiskUsage], list[CheckFailure]]:
        """Measure each writable device. One that is unreadable, or has become read-only, is a failure."""
        globs = [pattern.rstrip("/") or "/" for pattern in self.ignore]
        mounts = {mount.path: mount for mount in _list_mounts()}
        measured_ids: set[str] = set()
        errors: dict[str, tuple[str, OSError]] = {}

        def is_included(path: str) -> bool:
            return not any(fnmatchcase(path, glob) for glob in globs)

        def measure_mount(path: str) -> DiskUsage | None:
            try:
                # In a container, single files such as /etc/hosts are bind-mounted from the host.
                usage = _get_usage(path) if is_directory(Path(path)) else None
            except OSError as error:
                errors.setdefault(mounts[path].storage_id, (path, error))
                return None
            measured_ids.add(mounts[path].storage_id)
            return usage

        disks = [disk for disk in list_local_disks(mounts.values(), measure_mount) if is_included(disk.mount)]
        problems = [
            _build_read_failure(path, error)
            for storage_id, (path, error) in errors.items()
            if storage_id not in measured_ids and is_included(path)
        ]
        # The kernel remounts a file system read-only after an I/O error, which removes it from `disks`.
        seen_paths: set[str] = probe.saved_state.setdefault("writable_paths", set())
        seen_paths.intersection_update(mounts)
        seen_paths.update(disk.mount for disk in disks)
        for path in sorted(seen_paths):
            if mounts[path].is_read_only:
                text = f"{path} was remounted read-only"
                problems.append(CheckFailure(Status.ERROR, text, text, path))
        return disks, problems

    def _list_failures(self, disk: DiskUsage, time_left: timedelta | None) -> list[CheckFailure]:
        space, inodes = self._get_level(disk.percent), self._get_level(disk.inodes_percent)
        limit = self.full_within
        if limit and time_left and time_left < limit and not (space and space[0].is_failing):
            space = Status.ERROR, f"error if full within {format_duration(limit)}"
        inode_text = f"{disk.mount} has used {disk.inodes_percent}% of its inodes, {disk.inodes_free:,} free"
        resources = (("space", space, _format_space(disk, time_left)), ("inodes", inodes, inode_text))
        return [
            CheckFailure(level[0], f"{summary} ({level[1]})", f"{resource} on {disk.mount}", disk.mount)
            for resource, level, summary in resources
            if level
        ]

    def _get_level(self, percent: int) -> tuple[Status, str] | None:
        if percent >= self.critical:
            return Status.CRITICAL, f"critical from {self.critical:g}%"
        for status, limit in ((Status.ERROR, self.error), (Status.WARN, self.warn)):
            if percent > limit:
                return status, f"{status} over {limit:g}%"
        return None


def _list_mounts() -> list[Mount]:
    return [Mount(*partition[:4]) for partition in psutil.disk_partitions(all=True)]


def _get_usage(path: str) -> DiskUsage:
    stat = os.statvfs(path)
    used, free = (stat.f_blocks - stat.f_bfree) * stat.f_frsize, stat.f_bavail * stat.f_frsize
    return DiskUsage(path, used, free, stat.f_files, stat.f_ffree)


def _build_read_failure(path: str, error: OSError) -> CheckFailure:
    if isinstance(error, PermissionError):
        text = f"permission denied for {path}; give Pulse's user access to its parent directories"
        return CheckFailure(Status.UNKNOWN, text, f"no permission for {path}")
    text = f"{path}: {error.strerror}"
    return CheckFailure(Status.ERROR, text, text, path)


def _is_on_mount(root: Path, directory: Path) -> bool:
    """Return whether `directory` is below `root` on the same storage, unlike /proc or an ignored disk."""
    if not directory.is_relative_to(root):
        return False
    mounts = {Path(mount.path): mount.storage_id for mount in _list_mounts()}

    def get_storage_id(path: Path) -> str | None:
        return next((mounts[parent] for parent in (path, *path.parents) if parent in mounts), None)

    return get_storage_id(directory) == get_storage_id(root)


def _sort_by_usage(disks: list[DiskUsage]) -> list[DiskUsage]:
    return sorted(disks, key=lambda disk: -max(disk.percent, disk.inodes_percent))


def _get_metric_name(disk: DiskUsage) -> str:
    return f"gb_free {disk.mount}"


def _load_history(probe: ProbeContext, timeout: timedelta) -> list[Rollup]:
    """Return the hourly history, or [] if the database fails or stalls: a full disk may be the reason."""

    def read_history() -> list[Rollup]:
        with probe.store.read_transaction() as db:
            return history.list_rollups(db, [probe.name], probe.now - 2 * DAY, probe.now)

    with suppress(StoreError, TimeoutError):
        return run_with_timeout(timeout, read_history)
    return []


def _compute_forecasts(
    probe: ProbeContext, disks: list[DiskUsage], hours: list[Rollup]
) -> dict[str, timedelta | None]:
    """Return each mount's time to full: the shorter of the estimates from the last hour and two days."""
    previous: dict[str, Samples] = probe.saved_state.get("recent", {})
    recent: dict[str, Samples] = {}
    forecasts: dict[str, timedelta | None] = {}
    for disk in disks:
        key, latest = _get_metric_name(disk), (probe.now, disk.free / GB)
        samples = [sample for sample in previous.get(key, []) if probe.now - HOUR <= sample[0] < probe.now]
        hourly = [(hour.midpoint, hour.metrics[key]) for hour in hours if key in hour.metrics]
        estimates = (estimate_time_to_full([*series, latest]) for series in (samples, hourly))
        forecasts[disk.mount] = min(filter(None, estimates), default=None)
        is_due = not samples or probe.now - samples[-1][0] >= 2 * MINUTE
        recent[key] = [*samples, latest] if is_due else samples
    probe.saved_state["recent"] = recent
    return forecasts


def _format_space(disk: DiskUsage, time_left: timedelta | None) -> str:
    text = f"{disk.mount} is {disk.percent}% full, {format_size(disk.free)} free"
    if time_left is None:
        return text

    return f"{text}, full in about {format_forecast(time_left)}"


def _build_fields(disk: DiskUsage, time_left: timedelta | None) -> dict[str, Any]:
    fields = {
        "mount": disk.mount,
        "percent_used": disk.percent,
        "gb_free": round(disk.free / GB, 2),
        "gb_total": round(disk.total / GB, 2),
        "inodes_percent_used": disk.inodes_percent,
    }
    # Omitted rather than None, so that `hours_to_full < 24` does not raise a `TypeError`.
    return fields | ({"hours_to_full": round(time_left / HOUR, 1)} if time_left else {})


CHECK = DiskCheck

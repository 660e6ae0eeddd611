"""Checks the age and size of a file, or of the newest of several. Intended for backups."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from stat import S_ISDIR

from ....models.checks.readings import Reading, Status
from ....models.common.paths import is_directory
from ....models.common.quantities import Size, format_size
from ....models.common.times import DAY, HOUR, Duration, format_duration
from ..base import Check, ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, require_threshold_order
from ..filesystem import expand_glob, read_with_timeout


class FileCheck(Check):
    path: Path
    """A file, a glob or a directory. For a glob or a directory, the newest entry is checked."""
    max_age: Duration | None = None
    """The maximum time since the last modification."""
    min_size: Size | None = None
    """The minimum size. It does not apply while the file is growing."""
    max_size: Size | None = None
    """The maximum size."""

    _validate_thresholds = require_threshold_order("min_size", "max_size")

    def run_probe(self, probe: ProbeContext) -> Reading:
        return read_with_timeout(probe, self.timeout, str(self.path), lambda: self._check_file(probe))

    def _check_file(self, probe: ProbeContext) -> Reading:
        path = probe.home.resolve_path(self.path)
        try:
            entries = path.iterdir() if is_directory(path) else expand_glob(probe, self.path)
            newest = max(_stat_files(entries), key=lambda entry: entry[1].st_mtime, default=None)
        except PermissionError as error:
            message = f"permission denied for {error.filename}; give Pulse's user access"
            return build_unknown(message, "no permission")
        except OSError as error:
            return CheckFailure(Status.ERROR, f"{path}: {error.strerror}", str(error.strerror)).to_reading()
        if newest is None:
            message = f"there is no file {'in' if path.is_dir() else 'at'} {path}"
            return Reading(status=Status.ERROR, message=message, cause="missing", data={"exists": False})

        file, stat = newest
        age = probe.now - datetime.fromtimestamp(stat.st_mtime, UTC)
        metrics = {"age_hours": round(max(age / HOUR, 0), 2)}
        failures = list(self._check_age(file, age))
        summary = f"{file} is {format_duration(max(age, timedelta()))} old"
        if not S_ISDIR(stat.st_mode):
            metrics["size_bytes"] = stat.st_size
            failures += self._check_size(file, stat.st_size, probe)
            summary += f", {format_size(stat.st_size)}"
        elif self.min_size is not None or self.max_size is not None:
            text = f"{file} is a directory, which has no size; set `path` to a file or a glob"
            failures.append(CheckFailure(Status.UNKNOWN, text, "a folder"))
        return build_reading(failures, summary, metrics | {"exists": True, "path": str(file)}, metrics)

    def _check_age(self, file: Path, age: timedelta) -> Iterator[CheckFailure]:
        if self.max_age and age > self.max_age:
            text = f"{file} is {format_duration(age)} old, expected at most {format_duration(self.max_age)}"
            yield CheckFailure(Status.ERROR, text, "too old")
        elif self.max_age and age < -DAY:  # it would count as the newest file until that date
            text = f"{file} is dated {format_duration(age)} in the future"
            yield CheckFailure(Status.ERROR, text, "dated in the future")

    def _check_size(self, file: Path, size_bytes: int, probe: ProbeContext) -> Iterator[CheckFailure]:
        last_file, last_size = probe.saved_state.get("last", (None, 0))
        probe.saved_state["last"] = file, size_bytes
        is_being_written = file == last_file and size_bytes > last_size
        summary = f"{file} has {format_size(size_bytes)}, expected"
        if self.min_size is not None and size_bytes < self.min_size and not is_being_written:
            yield CheckFailure(Status.ERROR, f"{summary} at least {format_size(self.min_size)}", "too small")
        if self.max_size is not None and size_bytes > self.max_size:
            yield CheckFailure(Status.ERROR, f"{summary} at most {format_size(self.max_size)}", "too large")


def _stat_files(paths: Iterator[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in paths:
        with suppress(FileNotFoundError):  # a broken symlink, or a file that was just rotated
            yield path, path.stat()


CHECK = FileCheck

"""Checks that a process is running, and measures its memory and CPU usage."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import psutil
from pydantic import Field, model_validator

from ....models.checks.instances import Instance
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError
from ....models.common.quantities import Pattern, Size, format_size
from ....models.common.times import MINUTE
from ..base import ProbeContext
from ..cgroup import CGROUP, read_cgroup_memory
from ..failures import MAX_LISTED_ITEMS, CheckFailure, build_reading, build_unknown
from ..processes import HostCheck

FULL_SCAN_INTERVAL = 10 * MINUTE

_NOT_RUNNING = {psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_STOPPED}
_HIDDEN_HINT = "/proc hides other users' processes; add Pulse's user to the hidepid group"

Count = Annotated[int, Field(ge=0)]
NonEmptyStr = Annotated[str, Field(min_length=1)]


class _ProcessUsage(NamedTuple):
    memory_bytes: int
    cpu_seconds: float
    start_timestamp: float


class ProcessCheck(HostCheck):
    delayed_metrics = ("cpu_percent",)

    name: NonEmptyStr | None = None
    """The process name, case-insensitive."""
    matches: Pattern | None = None
    """A regular expression to search for in the command line."""
    pidfile: Path | None = None
    """A file that contains the process id."""
    user: NonEmptyStr | None = None
    """The user that owns the process."""
    min: Count = 1
    """The minimum number of matching processes."""
    max: Count | None = None
    """The maximum number of matching processes. 0 means that none may run."""
    max_memory: Size | None = None
    """Fail if the total resident memory of the matching processes is higher."""

    @model_validator(mode="after")
    def _validate_selector(self) -> Self:
        if not (self.name or self.matches or self.pidfile):
            raise ValueError("set at least one of name, matches or pidfile")
        if self.max is not None and self._min_count > self.max:
            raise ValueError("min must not be above max")
        return self

    @property
    def _min_count(self) -> int:
        return 0 if self.max == 0 and "min" not in self.model_fields_set else self.min

    def run_probe(self, probe: ProbeContext) -> Reading:
        denied_pids: set[int] = set()
        try:
            pids = self._find_pids(probe, denied_pids)
        except PermissionError:
            message = f"permission denied for {self.pidfile}; give Pulse's user read access"
            return build_unknown(message, "no permission")
        label = self.name or (f"/{self.matches.pattern}/" if self.matches else str(self.pidfile))
        label += f" of the user {self.user}" if self.user else ""
        summary = f"{label}: {len(pids):,} running"
        failures: list[CheckFailure] = []
        if len(pids) < self._min_count:
            if 1 not in psutil.pids():
                return build_unknown(f"{summary}, but {_HIDDEN_HINT}", "hidden processes")
            cause = "too few" if pids else "not running"
            summary = summary if pids else f"{label}: not running"
            failures.append(CheckFailure(Status.CRITICAL, f"{summary}, expected at least {self.min}", cause))
        elif self.max is not None and len(pids) > self.max:
            text = f"{summary}, expected at most {self.max}"
            failures.append(CheckFailure(Status.CRITICAL, text, "too many"))
        elif self._needs_all_matches and denied_pids:
            text = f"{summary}, but permission to read pid {min(denied_pids)} was denied; set `user`"
            failures.append(CheckFailure(Status.UNKNOWN, text, "no permission"))
        elif self._needs_all_matches and self._may_miss_hidden_processes():
            failures.append(
                CheckFailure(Status.UNKNOWN, f"{summary}, but {_HIDDEN_HINT}", "hidden processes")
            )
        metrics = {"count": len(pids)} | _measure_processes(pids, probe)
        failures += self._check_memory(label, metrics.get("memory_bytes")) if pids else []
        limits = {"memory_bytes": _get_total_memory() if self.max_memory is None else self.max_memory}
        reading = build_reading(
            failures, summary, metrics | {"pids": pids[:MAX_LISTED_ITEMS], "limits": limits}, metrics
        )
        if "start_timestamp" not in metrics:
            return reading
        instance = _build_instance(probe.saved_state["usages"][1])
        return reading.model_copy(update={"instances": {f"Process {label}": instance}})

    @property
    def _needs_all_matches(self) -> bool:
        """Whether an additional matching process could change an ok status."""
        return self.max is not None or self.max_memory is not None

    def _may_miss_hidden_processes(self) -> bool:
        return not self.pidfile and 1 not in psutil.pids() and self.user != psutil.Process().username()

    def _check_memory(self, label: str, memory_bytes: float | None) -> list[CheckFailure]:
        if self.max_memory is None:
            return []
        if memory_bytes is None:
            text = f"{label}: failed to read its memory usage; run Pulse as the process's user"
            return [CheckFailure(Status.UNKNOWN, text, "memory not readable")]
        usage = format_size(int(memory_bytes))
        text = f"{label} uses {usage} of memory, expected at most {format_size(self.max_memory)}"
        return [CheckFailure(Status.ERROR, text, "too much memory")] if memory_bytes > self.max_memory else []

    def _find_pids(self, probe: ProbeContext, denied_pids: set[int]) -> list[int]:
        """Return the matching pids. Add those that could not be read to `denied_pids`."""

        def is_match(pid: int) -> bool:
            try:
                return self._matches_process(pid)
            except psutil.AccessDenied:
                denied_pids.add(pid)
            except psutil.Error:  # exited since it was listed
                pass
            return False

        if self.pidfile:
            pidfile = probe.home.resolve_path(self.pidfile)
            pids = _read_pid(pidfile)
            if pids is None and not self._min_count:  # otherwise the missing process fails the check
                raise PulseError(f"{pidfile} does not start with a process id")
            return list(filter(is_match, pids or []))
        # While all cached processes are still running, additional matches cannot change the status.
        scanned_at, cached_pids = probe.saved_state.get("last_scan", (probe.now, ()))
        is_enough = not self._needs_all_matches and len(cached_pids) >= self.min > 0
        is_fresh = probe.now - scanned_at < FULL_SCAN_INTERVAL
        if is_enough and is_fresh and all(map(is_match, cached_pids)):
            return list(cached_pids)
        pids = list(filter(is_match, psutil.pids()))
        probe.saved_state["last_scan"] = probe.now, pids
        return pids

    def _matches_process(self, pid: int) -> bool:
        process = psutil.Process(pid)
        # The command line is last, because macOS denies access to other users' command lines.
        return (
            (not self.name or process.name().lower() == self.name.lower())
            and (not self.user or process.username() == self.user)
            and (not self.matches or bool(self.matches.search(" ".join(process.cmdline()))))
            and process.status() not in _NOT_RUNNING
        )


def _measure_processes(pids: list[int], probe: ProbeContext) -> dict[str, float]:
    """Return the metrics summed over `pids`, or none if one is unreadable: a partial sum would mislead."""
    usages: dict[int, _ProcessUsage] = {}
    try:
        for pid in pids:
            with suppress(psutil.NoSuchProcess), (process := psutil.Process(pid)).oneshot():
                cpu = process.cpu_times()
                usages[pid] = _ProcessUsage(
                    process.memory_info().rss, cpu.user + cpu.system, process.create_time()
                )
    except psutil.AccessDenied:
        return {}
    previous: dict[int, _ProcessUsage]
    previous_time, previous = probe.saved_state.get("usages", (None, {}))
    sample_time = time.monotonic()
    probe.saved_state["usages"] = sample_time, usages
    if not usages:
        return {}
    metrics: dict[str, float] = {
        "memory_bytes": sum(usage.memory_bytes for usage in usages.values()),
        "start_timestamp": min(usage.start_timestamp for usage in usages.values()),
    }
    if previous_time is not None:
        elapsed_s = sample_time - previous_time
        cpu_seconds = 0.0
        for pid, usage in usages.items():
            if pid in previous:
                cpu_seconds += max(usage.cpu_seconds - previous[pid].cpu_seconds, 0)
            elif usage.start_timestamp > time.time() - elapsed_s:  # started since the previous probe
                cpu_seconds += usage.cpu_seconds
        metrics["cpu_percent"] = round(100 * cpu_seconds / elapsed_s, 1)
    return metrics


def _build_instance(usages: dict[int, _ProcessUsage]) -> Instance:
    starts = sorted(
        (datetime.fromtimestamp(usage.start_timestamp, UTC), pid) for pid, usage in usages.items()
    )
    return Instance(id=str(starts[0][1]), started_at=starts[0][0], last_started_at=starts[-1][0])


def _get_total_memory() -> int:
    """Return the machine's memory, or the limit of Pulse's container if that is lower."""
    total = psutil.virtual_memory().total
    with suppress(PulseError):
        if container := read_cgroup_memory(CGROUP):
            return min(container.total, total)
    return total


def _read_pid(file: Path) -> list[int] | None:
    """Return the pid in `file` as a list, which is empty if the file is. Return None if it is invalid."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            words = stream.read(100).split()
    except FileNotFoundError:
        return []
    pids = [int(word) for word in words[:1] if word.isdecimal() and 0 < int(word) < 2**31]
    return pids if pids or not words else None


CHECK = ProcessCheck

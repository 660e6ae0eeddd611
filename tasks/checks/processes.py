"""The base class of the checks whose LLM tool lists the host's top processes."""

import time
from contextlib import suppress

import psutil

from ...models.common.base import PulseError
from ...models.common.quantities import format_size
from .base import Check, InspectionTool, ProbeContext

MAX_PROCESSES = 10
SAMPLE_INTERVAL_S = 0.5


class HostCheck(Check):
    inspection_tool = InspectionTool(
        "top_processes", "The processes that use the most memory and CPU now, by name. Leave `part` empty."
    )

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        if part:
            raise PulseError(f"this check has no part {part!r}; leave `part` empty")
        return _report_top_processes()


def _report_top_processes() -> str:
    """List process names only, because command lines can contain passwords."""
    # Not `process_iter`: it shares its objects between threads, including the CPU sample's baseline.
    processes: list[psutil.Process] = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            process.cpu_percent()
            processes.append(process)
    time.sleep(SAMPLE_INTERVAL_S)
    rows: list[tuple[int, float, str]] = []
    for process in processes:
        with suppress(psutil.Error), process.oneshot():
            memory, cpu = process.memory_info().rss, process.cpu_percent()
            label = f"{process.name()} (pid {process.pid}, user {process.username()}, {process.status()})"
            rows.append((memory, cpu, f"{format_size(memory):>10} {cpu:5.0f}% of a core  {label}"))
    by_memory = sorted(rows, reverse=True)[:MAX_PROCESSES]
    by_cpu = sorted((row for row in rows if row[1]), key=lambda row: -row[1])[:MAX_PROCESSES]
    lines = [f"{len(rows):,} processes on {psutil.cpu_count()} cores. By memory:"]
    lines += [row[2] for row in by_memory]
    lines += ["By CPU:", *(row[2] for row in by_cpu)] if by_cpu else ["No process is using the CPU."]
    return "\n".join(lines)

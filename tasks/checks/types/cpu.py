"""Checks the average CPU utilization of all cores since the last probe."""

import time
from collections import deque
from datetime import datetime, timedelta
from typing import NamedTuple

import psutil

from ....models.checks.readings import Reading, Status
from ....models.common.quantities import Percent
from ....models.common.times import SECOND, Duration, format_duration
from ..base import ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, require_threshold_order
from ..processes import HostCheck


class CpuSample(NamedTuple):
    """CPU seconds since boot, summed over all cores."""

    at: datetime
    total: float
    idle: float
    iowait: float


class CpuCheck(HostCheck):
    warn: Percent = 85
    """Warn above this utilization of all cores."""
    error: Percent = 95
    """Fail above this utilization."""
    critical: Percent | None = None
    """Fail as critical above this utilization."""
    window: Duration | None = None
    """The averaging window. Default: `every`."""

    _validate_thresholds = require_threshold_order("warn", "error", "critical")

    def run_probe(self, probe: ProbeContext) -> Reading:
        if "samples" not in probe.saved_state:
            sample_duration = min(SECOND, self.timeout / 2)
            probe.saved_state["samples"] = deque([_sample_cpu(probe.now - sample_duration)])
            time.sleep(sample_duration.total_seconds())
        return self.evaluate_samples(probe.saved_state["samples"], _sample_cpu(probe.now))

    def evaluate_samples(self, samples: deque[CpuSample], latest: CpuSample) -> Reading:
        # An early re-probe still averages over the whole window, or a spike would confirm itself.
        window = 0.95 * (self.window or self.every)
        while len(samples) > 1 and latest.at - samples[1].at >= window:
            samples.popleft()
        first = samples[0]
        samples.append(latest)

        total = latest.total - first.total
        if total <= 0:
            return build_unknown("the kernel's CPU time counters did not advance", "no CPU time")
        iowait = max(latest.iowait - first.iowait, 0) / total
        busy = max(1 - (latest.idle - first.idle) / total - iowait, 0)
        percent, load, cores = round(100 * busy, 1), round(psutil.getloadavg()[0], 2), psutil.cpu_count()
        duration = format_duration(max(latest.at - first.at, timedelta()))
        summary = f"the CPU was {percent:g}% busy over {duration}"
        limits = {Status.CRITICAL: self.critical, Status.ERROR: self.error, Status.WARN: self.warn}
        failures = [
            CheckFailure(status, f"{summary} ({status} over {limit:g}%), load {load:g}", "busy CPU")
            for status, limit in limits.items()
            if limit is not None and percent > limit
        ]
        metrics = {"percent_used": percent, "percent_iowait": round(100 * iowait, 1), "load": load}
        return build_reading(failures[:1], f"{summary}, load {load:g}", metrics | {"cores": cores}, metrics)


def _sample_cpu(at: datetime) -> CpuSample:
    times = psutil.cpu_times()._asdict()
    # Linux counts the time of virtual machines twice: as guest time and as user time.
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return CpuSample(at, total, times["idle"], times.get("iowait", 0))


CHECK = CpuCheck

"""Checks the memory that is available without swapping."""

from pathlib import Path

import psutil

from ....models.checks.readings import Reading, Status
from ....models.common.quantities import Percent, format_size
from ..base import ProbeContext
from ..cgroup import CGROUP, MemoryUsage, read_cgroup_memory
from ..failures import CheckFailure, build_reading, require_threshold_order
from ..processes import HostCheck

ZFS_ARCSTATS = Path("/proc/spl/kstat/zfs/arcstats")


class MemoryCheck(HostCheck):
    warn_below: Percent | None = None
    """Warn when less than this percentage is available."""
    error_below: Percent = 5
    """Fail when less than this percentage is available."""
    critical_below: Percent | None = None
    """Fail as critical when less than this percentage is available."""

    _validate_thresholds = require_threshold_order(
        "warn_below", "error_below", "critical_below", descending=True
    )

    def run_probe(self, probe: ProbeContext) -> Reading:
        memory = psutil.virtual_memory()
        cache = parse_reclaimable_arc(ZFS_ARCSTATS.read_text()) if ZFS_ARCSTATS.exists() else 0
        available = min(memory.available + cache, memory.total)
        return self.evaluate_memory(available, memory.total, read_cgroup_memory(CGROUP))

    def evaluate_memory(self, available: int, total: int, container: MemoryUsage | None = None) -> Reading:
        """Evaluate both the container's limit and the host's memory, since either can be exhausted."""
        machine = MemoryUsage(available, total)
        pools = {"memory": machine}
        if container and container.total < total:
            pools = {"the container's memory": container, "the host's memory": machine}
        results = [self._evaluate_pool(label, pool) for label, pool in pools.items()]
        primary = next(iter(pools.values()))
        percent, available_gb, total_gb = primary.percent, primary.available / 1e9, primary.total / 1e9
        metrics = {"percent_used": round(100 - percent, 1)}
        available_fields = {"percent_available": round(percent, 1), "gb_available": round(available_gb, 2)}
        data = metrics | available_fields | {"gb_total": round(total_gb, 2), "limits": {"percent_used": 100}}
        failures = [result for result in results if result.status is not Status.OK]
        return build_reading(failures, "; ".join(result.text for result in results), data, metrics)

    def _evaluate_pool(self, label: str, pool: MemoryUsage) -> CheckFailure:
        sizes = f"{format_size(pool.available)} of {format_size(pool.total)}"
        summary = f"{pool.percent:.1f}% of {label} is available, {sizes}"
        limits = {
            Status.CRITICAL: self.critical_below,
            Status.ERROR: self.error_below,
            Status.WARN: self.warn_below,
        }
        for status, limit in limits.items():
            if limit is not None and pool.percent < limit:
                return CheckFailure(status, f"{summary} ({status} under {limit:g}%)", "low memory")
        return CheckFailure(Status.OK, summary, "")


def parse_reclaimable_arc(arcstats: str) -> int:
    """Return the reclaimable bytes of the ZFS ARC. Linux counts them as used, so a NAS would appear full."""
    values = {row[0]: row[2] for row in map(str.split, arcstats.splitlines()) if len(row) == 3}
    return max(int(values.get("size", 0)) - int(values.get("c_min", 0)), 0)


CHECK = MemoryCheck

"""The memory limit and usage of the container that Pulse runs in."""

from pathlib import Path
from typing import NamedTuple

from ...models.common.base import PulseError

CGROUP = Path("/sys/fs/cgroup")
"""In a container, the container's cgroup. On a host, the root cgroup, which has no limit."""

# For cgroup v2 and v1: the limit file, the usage file, and the cache counters in memory.stat.
_CGROUP_LAYOUTS = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory/memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_V1_NO_LIMIT = 2**62  # v1 reports the largest multiple of the page size


class MemoryUsage(NamedTuple):
    available: int
    total: int

    @property
    def percent(self) -> float:
        return 100 * self.available / self.total


def read_cgroup_memory(cgroup: Path) -> MemoryUsage | None:
    """Return the memory available under the limit of `cgroup`, or None if it has no limit."""
    for limit_name, usage_name, caches in _CGROUP_LAYOUTS:
        file = cgroup / limit_name
        if not file.exists():
            continue
        try:
            raw_limit = file.read_text().strip()
            if raw_limit == "max" or (limit := int(raw_limit)) >= _V1_NO_LIMIT:
                return None
            used = int(file.with_name(usage_name).read_text())
            stat = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
            working_set = max(used - sum(int(stat.get(name, 0)) for name in caches), 0)
        except (OSError, ValueError) as error:
            raise PulseError(
                f"failed to read the container's memory usage in {file.parent}: {error}"
            ) from error
        return MemoryUsage(max(limit - working_set, 0), limit)
    return None

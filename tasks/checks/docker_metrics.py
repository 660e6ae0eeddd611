"""The memory and CPU metrics of running containers."""

from collections.abc import Sequence
from contextlib import suppress

import httpx

from .base import ProbeContext
from .docker_client import Container, ContainerStats, DockerApiError, DockerClient

MAX_MEASURED_CONTAINERS = 50


def measure_containers(
    client: DockerClient, containers: Sequence[Container], probe: ProbeContext
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the metrics and their limits. Stats that cannot be read by the client's deadline are omitted."""
    previous: dict[str, ContainerStats] = probe.saved_state.get("stats", {})
    latest: dict[str, ContainerStats] = {}
    metrics: dict[str, float] = {}
    limits: dict[str, float] = {}
    for container in containers[:MAX_MEASURED_CONTAINERS]:
        with suppress(
            DockerApiError, httpx.HTTPError, OSError, LookupError, TypeError, ValueError, AttributeError
        ):
            stats = latest[container.id] = client.get_stats(container.id)
            if stats.memory_bytes is not None:
                metric_name = f"memory_bytes {container.name}"
                metrics[metric_name] = stats.memory_bytes
                if stats.memory_limit:
                    limits[metric_name] = stats.memory_limit
            last = previous.get(container.id)
            # A restart resets the CPU counter.
            if last and stats.read_at > last.read_at and stats.cpu_seconds >= last.cpu_seconds:
                cores = (stats.cpu_seconds - last.cpu_seconds) / (
                    stats.read_at - last.read_at
                ).total_seconds()
                metrics[f"cpu_percent {container.name}"] = round(100 * cores, 1)
    probe.saved_state["stats"] = latest
    return metrics, limits

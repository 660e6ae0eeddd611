"""A read-only client of the Docker Engine API, which Podman also implements."""

import json
import os
import re
import ssl
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.masking import remove_partial_word
from ...utils.http import HttpResponse, create_client, fetch_url
from ...utils.tls import create_ssl_context
from .failures import format_excerpt
from .tls_contexts import get_tls_context

MAX_RESPONSE_BYTES = 50_000_000
MAX_LOG_BYTES = 1_000_000
SYSTEM_SOCKET = "/var/run/docker.sock"


class DockerApiError(PulseError):
    def __init__(self, response: HttpResponse) -> None:
        self.status = response.status
        super().__init__(f"Docker returned status {response.status}: {format_excerpt(response.text)}")


def validate_address(address: str) -> str:
    address = f"unix://{address}" if "/" in address and "://" not in address else address
    if not re.fullmatch(r"unix://.+|(tcp|https?)://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/?", address):
        raise ValueError(f'{address!r} is not an address like "unix://{SYSTEM_SOCKET}" or "tcp://nas:2375"')
    return address


def get_default_address() -> str:
    if address := os.environ.get("DOCKER_HOST"):
        try:
            return validate_address(address)
        except ValueError as error:
            raise PulseError(f"DOCKER_HOST: {error}; set `host` in the check") from None
    rootless = Path(os.environ.get("XDG_RUNTIME_DIR", "/run"), "docker.sock")
    sockets = (Path(SYSTEM_SOCKET), rootless, Path.home() / ".docker/run/docker.sock")
    return f"unix://{next(filter(os.path.exists, sockets), SYSTEM_SOCKET)}"


class DockerClient:
    """All requests share one deadline. They omit the API version, to work with old and new daemons."""

    def __init__(self, address: str, home: Home, timeout: timedelta) -> None:
        self._deadline = time.monotonic() + timeout.total_seconds()
        scheme, _, rest = address.partition("://")
        socket = str(home.resolve_path(rest)) if scheme == "unix" else None
        if scheme in ("tcp", "https") and os.environ.get("DOCKER_TLS_VERIFY"):
            certificate_directory = home.resolve_path(os.environ.get("DOCKER_CERT_PATH", "~/.docker"))
            scheme, context = "https", _create_tls_context(certificate_directory)
        else:
            context = get_tls_context()
        self._context, self._socket = context, socket
        self._url = f"{'https' if scheme == 'https' else 'http'}://{'docker' if socket else rest.rstrip('/')}"

    def limit_deadline(self, timeout: timedelta) -> None:
        """Allow the remaining requests at most `timeout` in total."""
        self._deadline = min(self._deadline, time.monotonic() + timeout.total_seconds())

    def list_containers(self) -> list[Container]:
        containers = map(Container.from_api, self._get_json("/containers/json?all=true", list))
        return sorted(containers, key=lambda container: container.name)

    def inspect_container(self, container_id: str) -> dict[str, Any]:
        return self._get_json(f"/containers/{container_id}/json", dict)

    def get_stats(self, container_id: str) -> ContainerStats:
        stats = self._get_json(f"/containers/{container_id}/stats?stream=false&one-shot=true", dict)
        memory = stats["memory_stats"]
        counters: dict[str, int] = memory.get("stats") or {}
        # As `docker stats` does, subtract the inactive page cache of cgroup v1 or v2.
        cache_bytes = counters.get("total_inactive_file", counters.get("inactive_file", 0))
        return ContainerStats(
            datetime.fromisoformat(stats["read"]),
            stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9,
            max(memory["usage"] - cache_bytes, 0) if "usage" in memory else None,
            memory.get("limit"),
        )

    def list_events(self, container_id: str, since: datetime, until: datetime) -> list[dict[str, Any]]:
        """Return the container's events that the daemon still has. Blocks until `until` has passed."""
        filters = json.dumps({"container": [container_id]})
        query = {"since": f"{since.timestamp():.9f}", "until": f"{until.timestamp():.9f}", "filters": filters}
        response = self._get_response(f"/events?{urlencode(query)}", MAX_RESPONSE_BYTES)
        try:
            return [json.loads(line) for line in response.body.splitlines()]
        except ValueError:
            raise DockerApiError(response) from None

    def get_logs(self, container_id: str, line_count: int, has_tty: bool) -> str:
        path = f"/containers/{container_id}/logs?stdout=true&stderr=true&tail={line_count}"
        response = self._get_response(path, MAX_LOG_BYTES)
        text = (response.body if has_tty else _strip_frame_headers(response.body)).decode(errors="replace")
        return remove_partial_word(text) if response.is_truncated else text

    def _get_json(self, path: str, expected_type: type) -> Any:
        response = self._get_response(path, MAX_RESPONSE_BYTES)
        with suppress(ValueError):
            if isinstance(document := json.loads(response.body), expected_type):
                return document
        raise DockerApiError(response)

    def _get_response(self, path: str, max_bytes: int) -> HttpResponse:
        if (timeout_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        response = fetch_url(
            create_client(self._context, None, self._socket), self._url + path, timeout_s, max_bytes
        )
        if response.status != 200:
            raise DockerApiError(response)
        return response


@cache
def _create_tls_context(directory: Path) -> ssl.SSLContext:
    try:
        context = create_ssl_context(directory / "ca.pem")
        context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
    except OSError as error:
        message = f"DOCKER_TLS_VERIFY requires ca.pem, cert.pem and key.pem in {directory}: {error}"
        raise PulseError(message) from error
    return context


def _strip_frame_headers(stream: bytes) -> bytes:
    """Remove the 8-byte header of each frame in `stream`. Its last 4 bytes are the frame's length."""
    chunks: list[bytes] = []
    start = 8
    while start <= len(stream):
        length = int.from_bytes(stream[start - 4 : start])
        chunks.append(stream[start : start + length])
        start += length + 8
    return b"".join(chunks)


class ContainerStats(NamedTuple):
    read_at: datetime
    cpu_seconds: float
    memory_bytes: int | None
    """None if the kernel's memory controller is disabled."""
    memory_limit: int | None
    """The machine's total if the container has no limit."""


class Container(NamedTuple):
    id: str
    name: str
    service: str
    """The Compose service name, if any."""
    state: str
    status: str
    """As `docker ps` shows it: `Up 2 hours (unhealthy)`, `Exited (1) 3 minutes ago`."""

    @classmethod
    def from_api(cls, entry: dict[str, Any]) -> Self:
        names: list[str] = entry["Names"] or [entry["Id"][:12]]
        labels: dict[str, str] = entry.get("Labels") or {}
        is_one_off = labels.get("com.docker.compose.oneoff") == "True"
        service = "" if is_one_off else labels.get("com.docker.compose.service", "")
        name = min(names, key=lambda name: name.count("/")).lstrip("/")  # the others are aliases of links
        return cls(entry["Id"], name, service, entry["State"], entry["Status"])

    @property
    def has_exited(self) -> bool:
        return self.state in ("exited", "stopped")  # Podman has both

    @property
    def exit_code(self) -> int | None:
        match = re.search(r"\((-?\d+)\)", self.status)
        return int(match[1]) if match else None

"""The addresses, connections and connection errors of network checks."""

import os
import socket
import ssl
import time
from contextlib import suppress
from datetime import timedelta
from ipaddress import IPv6Address, ip_address
from typing import Annotated, Any, Self, cast
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from ...models.checks.readings import Status
from ...models.common.addresses import format_address
from ...models.common.text import format_exception
from ...models.common.times import format_duration
from ...models.relations import Resource
from ...utils.threads import run_in_thread
from .base import Check
from .failures import CheckFailure, format_excerpt, normalize_cause

Port = Annotated[int, Field(ge=1, le=65535)]


class SocketCheck(Check):
    """A check of one host and port."""

    host: str
    """A host name or IP address, optionally with the port, as in `nas:22`."""
    port: Port
    """May be specified in `host` instead."""

    def list_resources(self) -> list[Resource]:
        return [Resource.from_address(self.host, self.port)]

    @model_validator(mode="before")
    @classmethod
    def _split_port_from_host(cls, raw_value: Any) -> Any:
        return split_port_from_host(cast(dict[str, Any], raw_value))

    @model_validator(mode="after")
    def _validate_host(self) -> Self:
        if not is_host_name(self.host):
            raise ValueError(f'host: {self.host!r} is not a name or address; write it like "nas.lan"')
        return self

    @property
    def address(self) -> str:
        return format_address(self.host, self.port)

    def open_connection(self, deadline: float) -> socket.socket:
        """Connect by `deadline`, even if DNS hangs or the host has many unreachable addresses."""
        timeout_s = get_remaining_seconds(deadline)
        attempt = run_in_thread(lambda: socket.create_connection((self.host, self.port), timeout_s))
        try:
            return attempt.result(timeout_s)
        except TimeoutError:
            attempt.add_done_callback(lambda future: future.exception() or future.result().close())
            raise


def split_port_from_host(table: dict[str, Any]) -> dict[str, Any]:
    """Move the port of a `host` such as `nas:22` to the key `port`."""
    host = table.get("host")
    if not isinstance(host, str) or "/" in host or (host.count(":") != 1 and "[" not in host):
        return table
    try:
        address = urlsplit(f"//{host.strip()}")
        port = {} if address.port is None else {"port": address.port}
    except ValueError:
        raise ValueError(f'host: {host!r} is invalid; expected "nas", "nas:22" or "[::1]:22"') from None
    if port and str(table.get("port", address.port)) != str(address.port):
        raise ValueError(f"host specifies port {address.port}, but port is {table['port']}")
    return table | port | {"host": address.hostname or ""}


def parse_address(address: str, default_port: int) -> tuple[str, int]:
    """Split `nas`, `nas:53` or `[::1]:53` into its host and port."""
    with suppress(ValueError):
        table = split_port_from_host({"host": address.strip()})
        if port := table.get("port", default_port):
            return _parse_host_name(table["host"]), port
    raise ValueError(f'{address!r} is not an address; write it like "10.0.0.1", "nas:53" or "[::1]:53"')


def _parse_host_name(value: str) -> str:
    host = value.strip().removeprefix("[").removesuffix("]")
    if ":" in host:
        with suppress(ValueError):
            return str(IPv6Address(host))
    elif is_host_name(host):
        return host
    raise ValueError(f'{value!r} is not a name or address without a port; write it like "nas.lan"')


HostName = Annotated[str, AfterValidator(_parse_host_name)]


def get_remaining_seconds(deadline: float) -> float:
    """Return the time until the monotonic `deadline`. It is positive, since 0 makes a socket non-blocking."""
    return max(deadline - time.monotonic(), 0.001)


def resolve_host(host: str, deadline: float) -> list[str]:
    """Return the IP addresses of `host` by `deadline`, or raise `socket.gaierror` or `TimeoutError`."""
    with suppress(ValueError):
        return [str(ip_address(host))]
    lookup = run_in_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM))
    return [str(entry[4][0]) for entry in lookup.result(get_remaining_seconds(deadline))]


def is_host_name(host: str) -> bool:
    try:
        return bool(host.encode("idna")) and not any(char in "/@" or char.isspace() for char in host)
    except UnicodeError:
        return False


def find_os_error(error: BaseException) -> BaseException:
    """Return the first `OSError` in the chain of `error`, or else its root cause."""
    while not isinstance(error, OSError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error


def build_connection_failure(target: str, error: BaseException, timeout: timedelta) -> CheckFailure:
    """Describe a connection `error` in the same terms, whichever library raised it."""
    error = find_os_error(error)
    if isinstance(error, TimeoutError):
        text = f"{target}: timed out after {format_duration(timeout)}"
        return CheckFailure(Status.CRITICAL, text, "timeout")
    if isinstance(error, socket.gaierror):
        text = f"{target}: name not resolved ({error.strerror})"
        return CheckFailure(Status.CRITICAL, text, "name not resolved")
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = f"certificate refused: {error.verify_message}"
    elif isinstance(error, ssl.SSLError):
        reason = f"TLS failed: {(error.reason or type(error).__name__).replace('_', ' ').lower()}"
    elif isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno).lower()
    else:
        reason = format_excerpt(format_exception(error))
    return CheckFailure(Status.CRITICAL, f"{target}: {reason}", normalize_cause(reason))

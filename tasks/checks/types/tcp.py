"""Checks that a TCP port accepts connections, and optionally its response."""

import errno
import socket
import time
from contextlib import suppress
from typing import Self

from pydantic import SecretStr, model_validator

from ....models.checks.readings import Reading, Status
from ..assertions import LatencyCheck, prefix_failures
from ..base import ProbeContext
from ..failures import CheckFailure, build_reading, format_excerpt
from ..network import SocketCheck, build_connection_failure, get_remaining_seconds

MAX_RESPONSE_BYTES = 65_536
_UNREACHABLE_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EHOSTDOWN)


class TcpCheck(LatencyCheck, SocketCheck):
    send: SecretStr | None = None
    """Text to send once connected."""
    contains: str = ""
    """Text that the response must contain, such as `SSH-2.0` in a banner."""
    closed: bool = False
    """Expect the port to refuse connections or time out: the check fails if it accepts one."""

    @model_validator(mode="after")
    def _validate_closed(self) -> Self:
        if self.closed and (self.send or self.contains or self.warn_latency or self.max_latency):
            raise ValueError("closed excludes send, contains, warn_latency and max_latency")
        return self

    def run_probe(self, probe: ProbeContext) -> Reading:
        start_time = time.monotonic()
        deadline = start_time + self.timeout.total_seconds()
        data = {"host": self.host, "port": self.port}
        try:
            with self.open_connection(deadline) as connection:
                latency_ms = round((time.monotonic() - start_time) * 1000, 1)
                response = self._send_and_receive(connection, deadline)
        except OSError as error:
            return self._build_error_reading(error, data)
        failures = list(self.check_latency(latency_ms))
        if self.closed:
            failures.append(CheckFailure(Status.CRITICAL, "the port is open, expected closed", "port open"))
        if self.contains not in response:
            actual = repr(format_excerpt(response)) if response else "nothing"
            text = f"received {actual}, expected {self.contains!r}"
            failures.append(CheckFailure(Status.CRITICAL, text, "wrong answer" if response else "no answer"))
        metrics = {"latency_ms": latency_ms}
        ok_message = f"{self.address}: connected in {latency_ms:.0f} ms"
        return build_reading(prefix_failures(self.address, failures), ok_message, data | metrics, metrics)

    def _build_error_reading(self, error: OSError, data: dict[str, str | int]) -> Reading:
        failure = build_connection_failure(self.address, error, self.timeout)
        if not self.closed:
            return failure.to_reading(**data)
        if isinstance(error, TimeoutError) or error.errno in _UNREACHABLE_ERRNOS:
            return build_reading([], f"{failure.text}, as expected", data, {})
        return failure._replace(status=Status.UNKNOWN).to_reading(**data)

    def _send_and_receive(self, connection: socket.socket, deadline: float) -> str:
        response, expected = bytearray(), self.contains.encode()
        if self.send:
            connection.settimeout(get_remaining_seconds(deadline))
            connection.sendall(self.send.get_secret_value().encode())
        with suppress(TimeoutError):
            while expected not in response and len(response) < MAX_RESPONSE_BYTES:
                if (remaining_s := deadline - time.monotonic()) <= 0:
                    break
                connection.settimeout(remaining_s)
                if not (chunk := connection.recv(4096)):
                    break
                response += chunk
        return response.decode(errors="replace")


CHECK = TcpCheck

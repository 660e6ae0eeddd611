"""Checks a host's packet loss and round-trip time with ICMP echo requests."""

import socket
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Self, cast

from pydantic import Field, model_validator
lazy import icmplib  # pyright: ignore[reportMissingTypeStubs]

from ....models.checks.readings import Reading, Status
from ....models.common.quantities import Percent
from ....models.relations import Resource
from ..assertions import LatencyCheck, prefix_failures
from ..base import ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, format_excerpt, require_threshold_order
from ..network import HostName, build_connection_failure, resolve_host

PACKET_INTERVAL_S = 0.1
_PERMISSION_HINT = (
    "Pulse's user may not open ICMP sockets; run `sysctl -w net.ipv4.ping_group_range='0 2147483647'` "
    "as root and add that setting to /etc/sysctl.d, or grant Pulse CAP_NET_RAW"
)


class IcmpCheck(LatencyCheck):
    host: HostName
    """A host name or IP address."""
    count: Annotated[int, Field(ge=1, le=100)] = 5
    """The number of echo requests in one probe."""
    packet_size: Annotated[int, Field(ge=0, le=65_000)] = 56
    """The payload of each request, in bytes."""
    warn_loss: Percent = 20
    """Warn if more than this percentage of the packets is lost."""
    max_loss: Percent = 60
    """Fail if more than this percentage of the packets is lost. Losing all of them always fails."""
    unreachable: bool = False
    """Expect no reply: the check fails if the host responds."""

    _validate_loss_limits = require_threshold_order("warn_loss", "max_loss")

    @model_validator(mode="after")
    def _validate_count(self) -> Self:
        if self.timeout.total_seconds() < (minimum_s := 2 * PACKET_INTERVAL_S * self.count):
            raise ValueError(f"count = {self.count} requires a timeout of at least {minimum_s:g}s")
        return self

    def list_resources(self) -> list[Resource]:
        return [Resource.from_address(self.host, 0)]

    def run_probe(self, probe: ProbeContext) -> Reading:
        deadline = time.monotonic() + self.timeout.total_seconds()
        try:
            # IPv4 first, because a name may have an IPv6 address that this machine has no route to.
            address = min(resolve_host(self.host, deadline), key=lambda address: ":" in address)
        except (socket.gaierror, TimeoutError) as error:
            failure = build_connection_failure(self.host, error, self.timeout)
            if self.unreachable:
                failure = failure._replace(status=Status.UNKNOWN)
            return failure.to_reading(host=self.host)
        try:
            result = self._send_requests(address, deadline)
        except icmplib.SocketPermissionError:
            return build_unknown(_PERMISSION_HINT, "permission denied")
        except icmplib.ICMPLibError as error:
            return build_unknown(f"{self.host}: failed to open an ICMP socket: {format_excerpt(str(error))}")

        received_count: int = result.packets_received
        metrics = {"loss_percent": round(100 * (self.count - received_count) / self.count, 1)}
        summary = f"{received_count} of {self.count} packets received"
        if received_count:
            metrics |= {"latency_ms": float(result.avg_rtt), "jitter_ms": float(result.jitter)}
            summary += f", round trip {result.avg_rtt:.1f} ms"
        elif not result.packets_sent:
            summary = "no packet could be sent; check this machine's routes and firewall"
            if self.unreachable:
                return build_unknown(f"{self.host}: {summary}", "not sent")
        failures = prefix_failures(self.host, self._check_metrics(metrics, summary))
        data = {"host": self.host, "address": address} | metrics
        return build_reading(failures, f"{self.host}: {summary}", data, metrics)

    def _send_requests(self, address: str, deadline: float) -> Any:
        """Use an unprivileged datagram socket, or a raw one if the system denies that."""
        reply_timeout_s = max((deadline - time.monotonic()) / self.count - PACKET_INTERVAL_S, 0.05)
        ping = cast(Any, icmplib).ping
        send = partial(ping, address, self.count, PACKET_INTERVAL_S, reply_timeout_s)
        try:
            return send(payload_size=self.packet_size, privileged=False)
        except icmplib.ICMPSocketError:
            return send(payload_size=self.packet_size, privileged=True)

    def _check_metrics(self, metrics: dict[str, float], summary: str) -> Iterator[CheckFailure]:
        has_reply = "latency_ms" in metrics
        if self.unreachable:
            if has_reply:
                yield CheckFailure(Status.CRITICAL, f"{summary}, expected no reply", "reachable")
        elif not has_reply:
            yield CheckFailure(Status.CRITICAL, summary, "no reply")
        else:
            loss = metrics["loss_percent"]
            for status, limit in ((Status.CRITICAL, self.max_loss), (Status.WARN, self.warn_loss)):
                if loss > limit:
                    text = f"{loss:g}% packet loss, expected at most {limit:g}%"
                    yield CheckFailure(status, text, "packet loss")
                    break
            yield from self.check_latency(metrics["latency_ms"])


CHECK = IcmpCheck

"""Fails while the hub is not connected to a peer."""

import time

from ....blocks.hub_client import HubClient, HubError
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError
from ....models.common.config_errors import format_suggestion
from ....models.hub.api_responses import HubStatus
from ..base import Check, ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, format_excerpt

POLL_INTERVAL_S = 0.25


class PeerCheck(Check):
    peer: str | None = None
    """The peer's name in agent-registry.json. Default: the check's name."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        name = self.peer or probe.name
        if not probe.home.registry:
            return build_unknown(f"agent-registry.json not found in {probe.home.path}", "no registry")
        try:
            peers = self._wait_for_status(probe, name).peers
        except HubError as error:  # the peer's state is unknown while the local hub is unavailable
            return build_unknown(str(error), "no hub")
        except PulseError as error:
            return build_unknown(str(error), "bad registry")
        if not (peer := peers.get(name)):
            suggestion = format_suggestion(name, peers)
            return build_unknown(f"the hub has no peer {name!r}{suggestion}", "no such peer")
        failures: list[CheckFailure] = []
        if not peer.connected:
            detail = f": {format_excerpt(peer.error)}" if peer.error else ""
            failures.append(CheckFailure(Status.CRITICAL, f"{name} is unreachable{detail}", "unreachable"))
        metrics = {"latency_ms": peer.latency_ms} if peer.connected and peer.latency_ms is not None else {}
        return build_reading(failures, f"{name} is connected", {"peer": name, **peer.model_dump()}, metrics)

    def _wait_for_status(self, probe: ProbeContext, name: str) -> HubStatus:
        """Return the hub's status. If the hub has just started, wait up to `timeout` for it to connect."""
        timeout_s = self.timeout.total_seconds()
        deadline = time.monotonic() + timeout_s
        while True:
            remaining_s = deadline - time.monotonic()
            is_last = probe.dry_run or remaining_s < 2 * POLL_INTERVAL_S
            try:
                status = HubClient.locate(probe.home, timeout=max(remaining_s, POLL_INTERVAL_S)).status()
            except HubError:
                if is_last:
                    raise
            else:
                peer = status.peers.get(name)
                if is_last or status.uptime > timeout_s or (peer and peer.connected):
                    return status
            time.sleep(POLL_INTERVAL_S)


CHECK = PeerCheck

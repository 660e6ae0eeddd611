"""One peer: its reconnect loop, its connections, and the choice between WebSocket and HTTP hook."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from websockets.exceptions import InvalidURI
from websockets.uri import WebSocketURI, parse_uri

from ..models.common.backoff import compute_backoff
from ..models.common.base import PulseError
from ..models.common.masking import mask_secrets
from ..models.hub.envelope import Envelope, HubDeliveryState, MessageRecord, format_wire_time
from ..models.hub.registry import AgentRegistry
from . import tls
from .connection import IDENTIFY_TIMEOUT_S, OutboundConnection, PeerConnection
from .event_stream import HubEventStream
from .hook_client import HookClient, HookError
from .outbox import HubOutbox
from .writer import GroupCommitWriter, WriteRequest

MIN_BACKOFF_S, MAX_BACKOFF_S = 1.0, 30.0
MAX_CONNECTIONS = 4
DELIVERY_WAIT_S = 1
"""How long `/send` waits for a delivery confirmation."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeerRoute:
    """The registry settings for reaching a peer. Connections are kept as long as these are unchanged."""

    agent: str
    token: str = field(repr=False)
    uri: WebSocketURI | None
    hook_url: str | None
    ca: object
    ssl_context: ssl.SSLContext | None = field(compare=False)

    @classmethod
    def from_registry(cls, name: str, registry: AgentRegistry) -> Self:
        peer = registry.peers[name]
        try:
            uri = parse_uri(peer.socket_url) if peer.socket_url else None
        except (InvalidURI, UnicodeError) as error:
            raise PulseError(f"peers.{name}: {mask_secrets(str(error))}") from None
        hook_url, ca = peer.build_hook_url(registry.agent), peer.ca or registry.tls.ca
        is_secure = (uri and uri.secure) or (hook_url or "").startswith("https:")
        ssl_context = tls.create_client_context(ca) if is_secure else None
        return cls(registry.agent, peer.token.get_secret_value(), uri, hook_url, ca, ssl_context)


def iter_backoff_delays() -> Iterator[float]:
    """Yield delays with jitter, so that hubs do not all reconnect simultaneously after a network outage."""
    for attempt in count():
        yield compute_backoff(attempt, MIN_BACKOFF_S, MAX_BACKOFF_S) * random.uniform(0.75, 1)


class HubPeer:
    def __init__(self, name: str, route: PeerRoute, writer: GroupCommitWriter, sse: HubEventStream) -> None:
        self.name, self.route, self._writer, self._event_stream = name, route, writer, sse
        self._has_work, self._connect_now = asyncio.Event(), asyncio.Event()
        self.outbox = HubOutbox(name, writer, self._has_work.set)
        self._connections: list[PeerConnection] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._hook: HookClient | None = None
        self._hook_delays, self._hook_retry_at = iter_backoff_delays(), 0.0
        self._is_unreachable = False
        """Whether a connection attempt has failed since the last connection. Only then is the hook used."""
        self._error: str = ""
        self._hook_error: str = ""

    def start(self) -> None:
        route = self.route
        self._hook = HookClient(route.hook_url, route.token, route.ssl_context) if route.hook_url else None
        self._is_unreachable, self._hook_retry_at = route.uri is None, 0
        self._tasks = [asyncio.create_task(self._run_delivery_loop())]
        if route.uri:
            self._tasks.append(asyncio.create_task(self._run_connect_loop(route.uri)))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.outbox.connection = None
        self.outbox.release_waiters()
        connections = list(self._connections)
        for connection in connections:
            connection.close()
        await asyncio.gather(*(connection.closed.wait() for connection in connections))
        if self._hook:
            await self._hook.close()

    async def set_route(self, route: PeerRoute) -> None:
        self.route = route  # first, so that the old token no longer authenticates
        await self.stop()
        await self.outbox.reset_window()
        self.start()

    def get_status(self) -> dict[str, Any]:
        connection = self._select_connection()
        offline_status = "disconnected" if self._is_unreachable else "connecting"
        errors = "; ".join(filter(None, (self._error, self._hook_error)))
        return {
            "status": "connected" if connection else offline_status,
            "latencyMs": connection and connection.latency_ms,
            "connectedAt": connection and format_wire_time(connection.connected_at),
            "direction": connection.direction if connection else "outbound" if self.route.uri else "inbound",
            "acknowledges": connection and connection.supports_acks,
            "backlog": self.outbox.backlog,
            "error": None if connection else errors or None,
        }

    @property
    def is_responsive(self) -> bool:
        return bool(self._connections or self._can_use_hook) and self.outbox.stalled_s < DELIVERY_WAIT_S

    def add_connection(self, connection: PeerConnection) -> None:
        if not self._connections:
            log.info("Connected to %s (%s).", self.name, connection.direction)
        if connection.direction == "inbound":
            # The peer is up. If it has restarted, the older connections are half-open.
            self._connect_now.set()
            for older in self._connections:
                older.check_liveness(IDENTIFY_TIMEOUT_S)
        self._connections.append(connection)
        for surplus in self._connections[:-MAX_CONNECTIONS]:
            surplus.close(reason="Replaced by a newer connection")
        self._is_unreachable, self._error, self._hook_error = False, "", ""
        self._has_work.set()

    def remove_connection(self, connection: PeerConnection) -> None:
        self._connections.remove(connection)
        if not self._connections:
            self._is_unreachable, self._error = self.route.uri is None, connection.close_reason
            log.info("Disconnected from %s: %s.", self.name, self._error)
        self._has_work.set()

    def confirm_delivery(self, message_id: str, state: HubDeliveryState) -> None:
        self.outbox.confirm_delivery(message_id, state)

    def receive_message(self, envelope: Envelope, on_stored: Callable[[], object]) -> None:
        entry = MessageRecord.from_inbound(envelope, self.name)

        def publish_entry() -> None:
            if entry.serial:
                self._event_stream.publish_message(entry.serial, envelope.text)
            on_stored()

        self._writer.enqueue_write(WriteRequest((entry,), publish_entry))

    def _select_connection(self) -> PeerConnection | None:
        newest_first = (connection for connection in reversed(self._connections) if connection.is_open)
        return min(newest_first, key=lambda connection: connection.direction != "outbound", default=None)

    @property
    def _can_use_hook(self) -> bool:
        return bool(self._hook) and self._is_unreachable and time.monotonic() >= self._hook_retry_at

    async def _run_connect_loop(self, uri: WebSocketURI) -> None:
        delays = iter_backoff_delays()
        while True:
            was_connected, error = await self._run_connection(uri)
            if was_connected:
                delays = iter_backoff_delays()
            elif not self._connections:
                if error != self._error:
                    log.warning("Failed to connect to %s: %s.", self.name, error)
                self._is_unreachable, self._error = True, error
                self._has_work.set()
            self._connect_now.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connect_now.wait(), next(delays))

    async def _run_connection(self, uri: WebSocketURI) -> tuple[bool, str]:
        """Connect and wait until closed. Return whether the handshake succeeded, and the close reason."""
        route = self.route
        try:
            async with asyncio.timeout(IDENTIFY_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: OutboundConnection(route.agent, uri, self, route.token),
                    uri.host,
                    uri.port,
                    ssl=route.ssl_context if uri.secure else None,
                )
        except (OSError, UnicodeError) as error:
            return False, f"{uri.host}:{uri.port}: {str(error) or 'connection timed out'}"
        try:
            await connection.closed.wait()
        finally:
            connection.close()
        return connection.peer is not None, connection.close_reason

    async def _run_delivery_loop(self) -> None:
        while True:
            self._has_work.clear()
            try:
                if not await self._run_delivery_step():
                    await self._has_work.wait()
            except PulseError as error:
                log.warning("Delivery to %s is blocked: %s", self.name, error)
                await asyncio.sleep(MIN_BACKOFF_S)

    async def _run_delivery_step(self) -> bool:
        """Run the next pending delivery step. Return False if there is none."""
        outbox = self.outbox
        # Keep an open connection, because switching resends every unconfirmed message.
        current = outbox.connection
        connection = current if current and current.is_open else self._select_connection()
        if connection is not outbox.connection:
            await outbox.set_connection(connection)
        elif outbox.can_refill:
            await outbox.fill_window(self.route.agent)
        elif self._hook and self._can_use_hook and (entry := outbox.oldest_entry):
            await self._post_to_hook(self._hook, entry.envelope)
        else:
            return False
        return True

    async def _post_to_hook(self, hook: HookClient, envelope: Envelope) -> None:
        try:
            self.outbox.confirm_delivery(envelope.id, await hook.post_envelope(envelope))
            self._hook_delays, self._hook_error = iter_backoff_delays(), ""
        except HookError as error:
            delay = next(self._hook_delays)
            self._hook_retry_at, self._hook_error = time.monotonic() + delay, mask_secrets(str(error))
            # The event loop's clock has millisecond resolution, so a timer can fire slightly early.
            asyncio.get_running_loop().call_later(delay + 0.01, self._has_work.set)
            self.outbox.release_waiters()

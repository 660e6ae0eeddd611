"""One connection to a peer: the handshake, keepalive pings and pulse/1.0 frames."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, cast

from websockets.client import ClientProtocol
from websockets.server import ServerProtocol
from websockets.uri import WebSocketURI

from ..models.hub.envelope import (
    MAX_FRAME_BYTES,
    PROTOCOL,
    Envelope,
    HubDeliveryState,
    InvalidMessageError,
    decode_json,
    encode_json,
)
from .websocket import WebSocketProtocol

ACK = "ack"
NOT_IDENTIFIED, UNAUTHORIZED = 4001, 4003
IDENTIFY_TIMEOUT_S = 5
PING_INTERVAL_S, IDLE_TIMEOUT_S = 10, 30
MAX_UNAUTHENTICATED_BYTES = 16 * 2**10
MAX_UNSTORED_BYTES = 4 * 2**20

log = logging.getLogger(__name__)


class PeerHandle(Protocol):
    """The interface that a connection requires of its peer."""

    name: str

    def add_connection(self, connection: PeerConnection) -> None: ...
    def remove_connection(self, connection: PeerConnection) -> None: ...
    def receive_message(self, envelope: Envelope, on_stored: Callable[[], object]) -> None: ...
    def confirm_delivery(self, message_id: str, state: HubDeliveryState) -> None: ...


class PeerConnection(WebSocketProtocol, ABC):
    direction: str

    def __init__(self, websocket: ClientProtocol | ServerProtocol, agent: str) -> None:
        super().__init__(websocket)
        self.agent = agent
        self.peer: PeerHandle | None = None
        self.supports_acks = False
        self.connected_at = datetime.now(UTC)
        self.latency_ms: float | None = None
        self._unauthenticated_bytes = self._unstored_bytes = 0
        self._is_paused: bool = False
        self._pending_acks: list[str] = []

    def send_envelopes(self, envelopes: Sequence[Envelope]) -> None:
        self.send_text(*[envelope.text for envelope in envelopes])
        if not self.supports_acks:
            # Frames are read in order, so the pong confirms that the peer has read the envelopes.
            ids = [envelope.id for envelope in envelopes]
            self.send_ping(lambda: self._confirm_deliveries(ids, HubDeliveryState.DELIVERED))

    def check_liveness(self, timeout_s: float) -> None:
        """Drop the connection unless the peer responds within `timeout_s`. Used after a suspected restart."""
        sent_at = time.monotonic()
        self._measure_latency()
        self._loop.call_later(timeout_s, self._close_if_idle, sent_at)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._timer = self._loop.call_later(IDENTIFY_TIMEOUT_S, self._on_identify_timeout)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self.peer:
            self._unauthenticated_bytes += len(data)
            if self._unauthenticated_bytes > MAX_UNAUTHENTICATED_BYTES:
                self.drop_connection("the peer sent too much data before identifying")

    def on_message(self, data: bytes | bytearray) -> None:
        frame: dict[str, Any] = {}
        try:
            frame = decode_json(data)
            if not self.peer:
                if self.is_open:
                    self._handle_handshake(frame)
            elif frame.get("protocol") == PROTOCOL:
                self._receive_envelope(self.peer, Envelope.from_peer(frame, self.peer.name))
            elif self.supports_acks and "protocol" not in frame:
                self._handle_control_frame(frame)
        except InvalidMessageError as error:
            id_field = {"id": frame["id"]} if isinstance(frame.get("id"), str) else {}
            self.send_text(encode_json({"type": "error", "message": str(error), **id_field}))
            if self.peer and frame:
                log.warning("Rejected a message from %s: %s", self.peer.name, error)

    def on_close(self) -> None:
        self._timer.cancel()
        if self.peer:
            self.peer.remove_connection(self)

    @abstractmethod
    def _handle_handshake(self, frame: dict[str, Any]) -> None:
        """Handle a frame that is received before the peer has identified."""

    def _complete_handshake(self, peer: PeerHandle, handshake: dict[str, Any]) -> None:
        self.peer, self.supports_acks = peer, _supports_acks(handshake)
        self._timer.cancel()
        self._send_keepalive()
        peer.add_connection(self)

    def _on_identify_timeout(self) -> None:
        self.close(NOT_IDENTIFIED, "Authentication timeout")

    def _send_keepalive(self) -> None:
        self._timer = self._loop.call_later(PING_INTERVAL_S, self._send_keepalive)
        self._close_if_idle(time.monotonic() - IDLE_TIMEOUT_S)
        self._measure_latency()

    def _close_if_idle(self, since: float) -> None:
        if self.last_received_at < since and not self._is_paused:
            self.drop_connection("the peer stopped responding to pings")

    def _measure_latency(self) -> None:
        sent_at = time.monotonic()

        def on_pong() -> None:
            self.latency_ms = round((time.monotonic() - sent_at) * 1000, 2)

        self.send_ping(on_pong)

    def _receive_envelope(self, peer: PeerHandle, envelope: Envelope) -> None:
        size = len(envelope.text)

        def on_stored() -> None:
            self._apply_backpressure(-size)
            if self.supports_acks:
                if not self._pending_acks:
                    self._loop.call_soon(self._send_acks)
                self._pending_acks.append(envelope.id)

        self._apply_backpressure(size)
        peer.receive_message(envelope, on_stored)

    def _apply_backpressure(self, size: int) -> None:
        """Pause reading while more than `MAX_UNSTORED_BYTES` are uncommitted, and resume afterwards."""
        self._unstored_bytes += size
        is_full = self._unstored_bytes > MAX_UNSTORED_BYTES
        if is_full != self._is_paused and not self.transport.is_closing():
            self._is_paused, self.last_received_at = is_full, time.monotonic()
            (self.transport.pause_reading if is_full else self.transport.resume_reading)()

    def _send_acks(self) -> None:
        ids, self._pending_acks = self._pending_acks, []
        self.send_text(encode_json({"type": ACK, "ids": ids}))

    def _handle_control_frame(self, frame: dict[str, Any]) -> None:
        if frame.get("type") == ACK and isinstance(frame.get("ids"), list):
            self._confirm_deliveries(frame["ids"], HubDeliveryState.ACKNOWLEDGED)
        elif frame.get("type") == "error" and "id" in frame and self.peer:
            log.warning("%s rejected %.300r: %.300r", self.peer.name, frame["id"], frame.get("message"))
            self._confirm_deliveries([frame["id"]], HubDeliveryState.REFUSED)

    def _confirm_deliveries(self, ids: Sequence[object], state: HubDeliveryState) -> None:
        for message_id in ids:
            if self.peer and isinstance(message_id, str):
                self.peer.confirm_delivery(message_id, state)


class InboundConnection(PeerConnection):
    direction = "inbound"

    def __init__(self, agent: str, authenticate: Callable[[object, object], PeerHandle | None]) -> None:
        super().__init__(ServerProtocol(max_size=MAX_FRAME_BYTES), agent)
        self._authenticate = authenticate

    def _handle_handshake(self, frame: dict[str, Any]) -> None:
        if frame.get("type") != "identify":
            self.close(NOT_IDENTIFIED, "Not identified")
        elif peer := self._authenticate(frame.get("agent"), frame.get("token")):
            features = {"features": [ACK]} if _supports_acks(frame) else {}
            self.send_text(encode_json({"type": "identified", "agent": self.agent, **features}))
            self._complete_handshake(peer, frame)
        else:
            self.close(UNAUTHORIZED, "Unauthorized")


class OutboundConnection(PeerConnection):
    direction = "outbound"

    def __init__(self, agent: str, uri: WebSocketURI, peer: PeerHandle, token: str) -> None:
        super().__init__(ClientProtocol(uri, max_size=MAX_FRAME_BYTES), agent)
        self._expected_peer, self._token = peer, token

    def on_open(self) -> None:
        frame = {"type": "identify", "agent": self.agent, "token": self._token, "features": [ACK]}
        self.send_text(encode_json(frame))

    def _handle_handshake(self, frame: dict[str, Any]) -> None:
        if frame.get("type") != "identified":
            return
        if frame.get("agent") == self._expected_peer.name:
            self._complete_handshake(self._expected_peer, frame)
        else:
            self.drop_connection(f"the hub at that address identified as {frame.get('agent')!r:.120}")

    def _on_identify_timeout(self) -> None:
        self.drop_connection(f"the peer did not identify within {IDENTIFY_TIMEOUT_S} s")


def _supports_acks(handshake: dict[str, Any]) -> bool:
    features = handshake.get("features")
    return isinstance(features, list) and ACK in cast("list[object]", features)

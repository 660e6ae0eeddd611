"""A WebSocket as an asyncio protocol, with pings in both directions and no task per connection."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from .write_buffer import wrap_buffered

CLOSE_TIMEOUT_S = 1
MAX_UNSENT_BYTES = 16 * 2**20


class WebSocketProtocol(asyncio.Protocol):
    def __init__(self, websocket: ClientProtocol | ServerProtocol) -> None:
        self._websocket = websocket
        self._loop = asyncio.get_running_loop()
        self._fragments = bytearray()
        self._pings = deque[tuple[int, Callable[[], object]]]()
        self._pings_sent = 0
        self._failure = ""
        self.last_received_at = time.monotonic()
        self.closed = asyncio.Event()

    def on_open(self) -> None: ...

    def on_message(self, data: bytes | bytearray) -> None: ...

    def on_close(self) -> None: ...

    @property
    def is_open(self) -> bool:
        return self._websocket.state is State.OPEN and not self.transport.is_closing()

    @property
    def close_reason(self) -> str:
        websocket = self._websocket
        close = websocket.close_rcvd or websocket.close_sent
        description = close and f"closed with {close.code} {close.reason!r}"
        return self._failure or str(websocket.handshake_exc or description or "the connection was lost")

    def send_text(self, *texts: str) -> None:
        if self.is_open:
            for text in texts:
                self._websocket.send_text(text.encode())
            self._flush_output()

    def send_ping(self, on_pong: Callable[[], object]) -> None:
        if self.is_open:
            self._pings_sent += 1
            self._pings.append((self._pings_sent, on_pong))
            self._websocket.send_ping(b"%d" % self._pings_sent)
            self._flush_output()

    def close(self, code: int = CloseCode.GOING_AWAY, reason: str = "") -> None:
        """Start the closing handshake. Frames that the peer has already sent are still processed."""
        if self.is_open:
            self._websocket.send_close(code, reason)
            self._flush_output()
            self._loop.call_later(CLOSE_TIMEOUT_S, self.transport.abort)
        elif self._websocket.state is State.CONNECTING:
            self.transport.abort()

    def drop_connection(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = wrap_buffered(transport)
        if isinstance(self._websocket, ClientProtocol):
            self._websocket.send_request(self._websocket.connect())
            self._flush_output()

    def data_received(self, data: bytes) -> None:
        self.last_received_at = time.monotonic()
        websocket = self._websocket
        websocket.receive_data(data)
        for event in websocket.events_received():
            if isinstance(event, Frame):
                self._on_frame(event)
                continue
            if isinstance(event, Request) and isinstance(websocket, ServerProtocol):
                websocket.send_response(websocket.accept(event))
            if self.is_open:
                self.on_open()
        self._flush_output()
        if websocket.close_expected():
            self._loop.call_later(CLOSE_TIMEOUT_S, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pings.clear()
        self.closed.set()
        self.on_close()

    def _on_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.PONG:
            # A peer may answer only the latest of several pings.
            number = bytes(frame.data)
            while self._pings and number.isdigit() and self._pings[0][0] <= int(number) <= self._pings_sent:
                self._pings.popleft()[1]()
        elif frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            self._fragments += frame.data
            if frame.fin:
                message, self._fragments = self._fragments, bytearray()
                self.on_message(message)

    def _flush_output(self) -> None:
        chunks = self._websocket.data_to_send()
        if not chunks or self.transport.is_closing():
            return
        self.transport.write(b"".join(chunks))
        if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.drop_connection("the peer is not reading: the send buffer is full")
        elif not chunks[-1]:
            # Half-close if possible: a TCP reset would prevent the peer from reading the close reason.
            if self.transport.can_write_eof():
                self.transport.write_eof()
            else:
                self.transport.close()

"""The server-sent event stream of inbound messages. Each subscriber is a cursor, so none blocks another."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from itertools import takewhile

from ..store.hub import messages
from .writer import GroupCommitWriter

MAX_BUFFER_BYTES = 2**20
"""The size of the buffer shared by all subscribers. One that is further behind reads the database."""


class HubEventStream:
    def __init__(self, writer: GroupCommitWriter, latest_serial: int) -> None:
        self._writer = writer
        self._buffer = deque[tuple[int, bytes]]()
        self._buffer_bytes = 0
        self._evicted_serial = self.latest_serial = latest_serial
        self._updated = asyncio.Event()
        self._is_closed = False

    def publish_message(self, serial: int, text: str) -> None:
        event = _format_event(serial, text)
        self._buffer.append((serial, event))
        self._buffer_bytes += len(event)
        while self._buffer_bytes > MAX_BUFFER_BYTES:
            self._evicted_serial, dropped = self._buffer.popleft()
            self._buffer_bytes -= len(dropped)
        self.latest_serial = serial
        self.wake_subscribers()

    def wake_subscribers(self) -> None:
        """Wake all subscribers. One without new messages sends a comment, which prevents idle timeouts."""
        self._updated.set()
        self._updated.clear()

    def close(self) -> None:
        self._is_closed = True
        self.wake_subscribers()

    async def stream_events(self, after: int | None) -> AsyncIterator[bytes]:
        # An id beyond the latest serial is from a replaced database, so replay from the start.
        cursor = self.latest_serial if after is None else after if after <= self.latest_serial else 0
        # The initial id lets a subscriber resume even if it disconnects before its first message.
        yield b"retry: 3000\n\nid: %d\n\n" % cursor
        while not self._is_closed:
            if cursor < (evicted_serial := self._evicted_serial):
                page = await self._writer.run_read(messages.list_received, cursor, evicted_serial)
                cursor = page[-1][0] if page else evicted_serial
                yield b"".join(_format_event(*row) for row in page)
            elif cursor < self.latest_serial:
                events, cursor = self._read_buffer(cursor), self.latest_serial
                yield events
            else:
                await self._updated.wait()
                if cursor == self.latest_serial:
                    yield b":\n\n"

    def _read_buffer(self, cursor: int) -> bytes:
        unread = [event for _, event in takewhile(lambda item: item[0] > cursor, reversed(self._buffer))]
        return b"".join(reversed(unread))


def _format_event(serial: int, text: str) -> bytes:
    return f"id: {serial}\ndata: {text}\n\n".encode()

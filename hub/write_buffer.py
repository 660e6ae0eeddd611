"""Coalesces socket writes. Each is a system call that wakes the reader, and costs more than a commit."""

import asyncio
from typing import Any, cast


def wrap_buffered(transport: asyncio.BaseTransport) -> asyncio.Transport:
    """Wrap `transport`, so that all writes in one event loop iteration are sent together."""
    return cast(asyncio.Transport, _BufferedTransport(cast(asyncio.Transport, transport)))


class _BufferedTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._buffer: list[bytes] = []
        self.is_closing = transport.is_closing
        self.get_write_buffer_size = transport.get_write_buffer_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._buffer:
            self._call_soon(self._flush_buffer)
        self._buffer.append(data)

    def write_eof(self) -> None:
        self._flush_buffer()
        if not self.is_closing():
            self._transport.write_eof()

    def close(self) -> None:
        self._flush_buffer()
        self._transport.close()

    def _flush_buffer(self) -> None:
        chunks, self._buffer = self._buffer, []
        if chunks and not self.is_closing():
            self._transport.write(b"".join(chunks))

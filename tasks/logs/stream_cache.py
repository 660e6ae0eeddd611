"""Keeps compressed logs open between probes, because a seek decompresses all preceding data."""

import os
import time
from collections.abc import Generator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from ...models.logs.cursors import FINGERPRINT_BYTES, compute_fingerprint
from .streams import BLOCK_BYTES, READ_ERRORS, is_compressed, open_log

_MAX_OPEN_STREAMS = 4
_WINDOW_BYTES = 2_000_000

type _FileVersion = tuple[int, int, int, int]


class SeekIncompleteError(Exception):
    """The probe's deadline passed during a seek, which the next probe continues."""


class StreamCache:
    def __init__(self) -> None:
        self._streams: dict[_FileVersion, _WindowedStream] = {}
        """Least recently used first."""
        self._fingerprints: dict[tuple[_FileVersion, int], str | None] = {}

    @contextmanager
    def open_stream(self, path: Path, offset: int, deadline: float) -> Generator[BufferedIOBase]:
        """Open `path` so that a seek to `offset` is fast, or raise `SeekIncompleteError` at `deadline`."""
        if not is_compressed(path):
            with open_log(path) as stream:
                yield stream
            return
        version = _get_version(path.stat())
        stream = self._streams.pop(version, None) or _WindowedStream(open_log(path))
        self._streams[version] = stream
        if len(self._streams) > _MAX_OPEN_STREAMS:
            self._streams.pop(next(iter(self._streams))).close()
        try:
            stream.decompress_to(offset, deadline)
            yield stream
        except READ_ERRORS:
            self._streams.pop(version).close()
            raise

    def get_fingerprint(
        self, path: Path, file_stat: os.stat_result, offset: int, deadline: float
    ) -> str | None:
        """Return the fingerprint of `path` at `offset`, or None if it is unreadable."""
        key = _get_version(file_stat), offset
        if key in self._fingerprints:
            return self._fingerprints[key]
        try:
            with self.open_stream(path, offset, deadline) as stream:
                fingerprint = compute_fingerprint(stream, offset)
        except READ_ERRORS:
            fingerprint = None
        if is_compressed(path):
            self._fingerprints[key] = fingerprint
        return fingerprint

    def clear(self) -> None:
        self._fingerprints.clear()
        while self._streams:
            self._streams.popitem()[1].close()


class _WindowedStream(BufferedIOBase):
    """Buffers the first and the most recent bytes of `source`, so that reading them needs no rewind."""

    def __init__(self, source: BufferedIOBase) -> None:
        self._source = source
        self._head = b""
        self._window = bytearray()
        self._window_end = self._position = 0

    def decompress_to(self, offset: int, deadline: float = float("inf")) -> None:
        while self._window_end < offset and (chunk := self._source.read1(BLOCK_BYTES)):
            if len(self._head) == self._window_end:
                self._head += chunk[: FINGERPRINT_BYTES - len(self._head)]
            self._window += chunk
            self._window_end += len(chunk)
            del self._window[:-_WINDOW_BYTES]
            if self._window_end < offset and time.monotonic() >= deadline:
                raise SeekIncompleteError

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _WINDOW_BYTES - BLOCK_BYTES:
            raise ValueError(f"size {size} does not fit the window of {_WINDOW_BYTES} bytes")
        start, end = self._position, self._position + size
        if end <= len(self._head):
            data = self._head[start:end]
        else:
            if start < self._window_end - len(self._window):
                self._window.clear()
                self._window_end = self._source.seek(0)
            self.decompress_to(end)
            index = start - self._window_end + len(self._window)
            data = bytes(self._window[index : index + size])
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence != os.SEEK_SET:
            raise ValueError(f"whence must be SEEK_SET, not {whence}")
        self._position = offset
        return offset

    def fileno(self) -> int:
        return self._source.fileno()

    def close(self) -> None:
        self._source.close()
        super().close()


def _get_version(file_stat: os.stat_result) -> _FileVersion:
    return file_stat.st_dev, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns

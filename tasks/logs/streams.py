"""Reads plain and compressed log files as blocks of whole lines."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from ...models.logs.encodings import (
    DEFAULT_ENCODING,
    MAX_BOM_BYTES,
    find_first_line_end,
    find_last_line_end,
    get_declared_encoding,
    transcode_to_utf8,
)
from ...models.logs.levels import MAX_HEADER_LENGTH
from ...models.logs.lines import MAX_JSON_LINE_BYTES, MAX_LINE_BYTES

BLOCK_BYTES = 131_072
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_OPENERS: dict[str, Callable[[Path], BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": zstd.ZstdFile,
}


def is_compressed(path: Path) -> bool:
    return path.suffix in _OPENERS


def open_log(path: Path) -> BufferedIOBase:
    return _OPENERS[path.suffix](path) if is_compressed(path) else path.open("rb")


def read_encoding(stream: BufferedIOBase) -> str:
    """Return the encoding that the BOM declares. Call it first: rewinding a compressed file is costly."""
    stream.seek(0)
    return get_declared_encoding(stream.read(MAX_BOM_BYTES))


class LineBlock(NamedTuple):
    lines: bytes
    """In UTF-8. Empty while the rest of a long line is being skipped."""
    start: int
    end: int
    in_long_line: bool
    encoding: str
    """The file's encoding, in which `start` and `end` are counted."""


def iter_blocks(
    stream: BufferedIOBase,
    offset: int,
    in_long_line: bool,
    is_complete: bool,
    encoding: str = DEFAULT_ENCODING,
) -> Iterator[LineBlock]:
    """Yield blocks from the stream's current `offset` to the last newline, or to EOF if `is_complete`.

    At offset 0, the BOM overrides `encoding`.
    """
    remainder, unit_bytes = b"", 1
    while chunk := stream.read(BLOCK_BYTES):
        data = remainder + chunk
        encoding = encoding if offset else get_declared_encoding(data)
        newline = "\n".encode(encoding)
        unit_bytes = len(newline)
        # A start position that was found by searching for the byte 0x0A can be inside a code unit.
        padding = min(-offset % unit_bytes, len(data))
        data, offset = data[padding:], offset + padding
        skipped = len(data) - len(data.lstrip(b"\0"))  # a sparse region, left by a writer after truncation
        if in_long_line and skipped < len(data):
            line_end = find_first_line_end(data, newline)
            skipped, in_long_line = line_end or len(data), not line_end
        skipped -= skipped % unit_bytes
        data, offset = data[skipped:], offset + skipped
        length = find_last_line_end(data, newline)
        is_json = b"{" in data[length : length + MAX_HEADER_LENGTH]
        if len(data) - length > (MAX_JSON_LINE_BYTES if is_json else MAX_LINE_BYTES) * unit_bytes:
            length, in_long_line = len(data) - len(data) % unit_bytes, True
        yield LineBlock(
            transcode_to_utf8(data[:length], encoding), offset, offset + length, in_long_line, encoding
        )
        remainder, offset = data[length:], offset + length
    if is_complete and (length := len(remainder) - len(remainder) % unit_bytes):
        yield LineBlock(
            transcode_to_utf8(remainder[:length], encoding), offset, offset + length, False, encoding
        )


def format_read_error(path: Path | str, error: BaseException) -> str:
    return f"{path} can't be read: {getattr(error, 'strerror', None) or error}"

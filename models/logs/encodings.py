"""Handles the encoding that a log's byte order mark (BOM) declares."""

import codecs

DEFAULT_ENCODING = "utf-8"
MAX_BOM_BYTES = 4
_ENCODINGS_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts with the BOM of UTF-16 LE, so it is tested first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def get_declared_encoding(first_bytes: bytes) -> str:
    names = (name for bom, name in _ENCODINGS_BY_BOM.items() if first_bytes.startswith(bom))
    return next(names, DEFAULT_ENCODING)


def transcode_to_utf8(data: bytes, encoding: str) -> bytes:
    """Return `data` as UTF-8. An invalid code unit becomes one character, so lengths stay convertible."""
    return data if encoding == DEFAULT_ENCODING else data.decode(encoding, errors="replace").encode()


def get_encoded_length(utf8_data: bytes, encoding: str) -> int:
    """Return the length in bytes that `utf8_data` had before it was transcoded from `encoding`."""
    return len(utf8_data if encoding == DEFAULT_ENCODING else utf8_data.decode().encode(encoding))


def find_first_line_end(data: bytes, newline: bytes) -> int:
    """Return the index after the first `newline` that is aligned to a code unit, or 0."""
    index = data.find(newline)
    while index > 0 and index % len(newline):
        index = data.find(newline, index + 1)
    return index + len(newline) if index >= 0 else 0


def find_last_line_end(data: bytes, newline: bytes) -> int:
    """Return the index after the last `newline` that is aligned to a code unit, or 0."""
    index = data.rfind(newline)
    while index > 0 and index % len(newline):
        index = data.rfind(newline, 0, index + len(newline) - 1)
    return index + len(newline) if index >= 0 else 0

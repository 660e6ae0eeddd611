"""Decodes URL, backslash and HTML escapes, and maps indexes in the decoded text back to the original."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

MAX_ESCAPE_DEPTH = 3

_ESCAPE = re.compile(
    r"(?:%|\\x|\\u00|&#x)(?P<hex>[0-9A-Fa-f]{2})(?:(?<=&#x..);)?|&#(?P<decimal>\d{2,3});"
    r"""|\\[\\"'/nrt]|&(?:quot|apos|amp|lt|gt);|#012|\+(?<=%..\+)"""
)
_CHARACTERS = {
    "\\n": "\n",
    "\\r": "\r",
    "\\t": "\t",
    "&quot;": '"',
    "&apos;": "'",
    "&amp;": "&",
    "&lt;": "<",
    "&gt;": ">",
    "#012": "\n",  # rsyslog
    "+": " ",
}


@dataclass(frozen=True)
class DecodedText:
    text: str
    source: DecodedText | None = None
    """The layer that `text` was decoded from. None for the original."""

    def get_original_index(self, index: int) -> int:
        if self.source is None:
            return index
        indexes, shifts = self._escape_offsets
        return self.source.get_original_index(index + shifts[bisect_left(indexes, index)])

    @cached_property
    def _escape_offsets(self) -> tuple[list[int], list[int]]:
        """The index in `text` of each decoded escape, and the number of characters removed before it."""
        indexes: list[int] = []
        shifts = [0]
        for match in _ESCAPE.finditer(self.source.text if self.source else ""):
            indexes.append(match.start() - shifts[-1])
            shifts.append(shifts[-1] + len(match[0]) - 1)
        return indexes, shifts


def decode_layers(text: str) -> list[DecodedText]:
    """Return `text`, followed by the result of decoding each level of nested escapes."""
    layers = [DecodedText(text)]
    for _ in range(MAX_ESCAPE_DEPTH):
        text, escape_count = _ESCAPE.subn(_decode_escape, text)
        if not escape_count:
            break
        layers.append(DecodedText(text, layers[-1]))
    return layers


def _decode_escape(match: re.Match[str]) -> str:
    if match["hex"] or match["decimal"]:
        return chr(int(match["hex"], 16) if match["hex"] else int(match["decimal"]))
    return _CHARACTERS.get(match[0], match[0][-1])

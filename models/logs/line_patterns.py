"""Generalizes a line into a regular expression for the lines that parse to the same level and template.

Numbers and hexadecimal ids become variables, unless a parsing rule reads their value. A new rule that
reads a value must be added to `_SIGNIFICANT_TEXT`.
"""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from .access import REQUEST_MARKER
from .fields import NUMERIC_KEYS

type Span = tuple[int, int]

VARIABLE_BYTES = b"0123456789abcdefABCDEF"
"""Lines that match one pattern are equal once these bytes are deleted."""

_NUMERIC_KEY = "|".join(dict.fromkeys(key.rpartition(".")[2] for key in NUMERIC_KEYS))
_SIGNIFICANT_TEXT = re.compile(
    r"<\d{1,3}>\d?"  # a syslog priority and protocol version
    rf"""|(?<![a-z])(?:{_NUMERIC_KEY})\\?["']? ?[=:] ?\\?["']? *\d+"""
    r"|\b(?:http|status(?:[ _]code)?)[ =:]{1,2}\d+"
    r"|(?<![\w.\\-])[\w.\\-]+(?=(?:@\S*)?\.(?:service|mount|timer|socket|swap))"  # the name of a systemd unit
    r"|\d+ out of \d+"  # the devices of an array
    r'|\\u[0-9a-f]{4}|#0\d\d|"MESSAGE" ?: ?\[[\d, ]+',  # escaped characters
    re.IGNORECASE,
)
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_MAC_ADDRESS = r"[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2}){5}"
_ID_PATTERNS = {
    "uuid": _UUID,
    "mac_address": _MAC_ADDRESS,
    "pointer": r"0x[0-9a-fA-F]++",
    "lower_hex": r"[0-9a-f]{8,}+",
    "upper_hex": r"[0-9A-F]{8,}+",
}
_VARIABLE = re.compile(
    rf"(?<![a-zA-Z0-9])(?![0-9]++(?![a-fA-Fx:-]))"
    rf"(?:{'|'.join(f'(?P<{name}>{pattern})' for name, pattern in _ID_PATTERNS.items())})(?![a-zA-Z0-9])"
    r"|[0-9]+"
)
# A color code or an escaped control character also separates a number from the preceding text.
_SEPARATE_NUMBER = re.compile(r"(?:(?<![\w.])|(?<=\dm)|(?<=\\[nrt])|(?<=#0\d\d))\d+(?!\w|\.\w)", re.ASCII)
_REQUEST_MARKER = re.compile(REQUEST_MARKER)


def replace_numbers(text: str, replacement: str) -> str:
    """Replace each variable in `text` except the long hexadecimal ids, which no name includes."""
    kept_groups = ("uuid", "lower_hex", "upper_hex")
    return _VARIABLE.sub(lambda match: match[0] if match.lastgroup in kept_groups else replacement, text)


def compile_line_pattern(raw: bytes, markers: Collection[int], timestamp: Span) -> re.Pattern[bytes]:
    """Return the pattern for `raw`. Group 1 is empty, and each further one spans two adjacent `markers`."""
    text = raw.decode("latin-1")  # one character for each byte, so that the indexes stay valid
    literal_indexes = {index for match in _SIGNIFICANT_TEXT.finditer(text) for index in range(*match.span())}
    is_request = bool(_REQUEST_MARKER.search(text))

    def generalize_variable(match: re.Match[str]) -> str:
        start, end = match.span()
        if start in literal_indexes or end - 1 in literal_indexes:
            return re.escape(match[0])
        if match.lastgroup:
            return _ID_PATTERNS[match.lastgroup]
        if text[end : end + 1].isdecimal():  # a marker splits the number
            return rf"\d{{{end - start}}}"
        if timestamp[0] <= start < timestamp[1] or not _SEPARATE_NUMBER.match(text, start):
            return r"\d++"
        if end - start >= 8:  # it may be a hexadecimal id that has no letter by chance
            return rf"(?:{_ID_PATTERNS['lower_hex']}|\d{{4,}}+)"
        # Zero negates a keyword, as in "0 errors", and 5xx makes a request an error.
        special_value = r"(?:0|5\d\d)" if is_request else "0"
        return match[0] if re.fullmatch(special_value, match[0]) else rf"(?!{special_value}\b)\d++"

    def iter_parts(start: int, end: int) -> Iterator[str]:
        for match in _VARIABLE.finditer(text, start, end):
            yield re.escape(text[start : match.start()]) + generalize_variable(match)
            start = match.end()
        yield re.escape(text[start:end])

    boundaries = pairwise((0, *sorted(markers), len(text)))
    first, *others = ("".join(iter_parts(start, end)) for start, end in boundaries)
    groups = "".join(f"({segment})" for segment in others[:-1])
    return re.compile(f"{first}(){groups}{''.join(others[-1:])}".encode("latin-1"))

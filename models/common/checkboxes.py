"""Parses Markdown checkboxes and their due dates."""

import re
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from .date_parser import AmbiguousDateError, parse_date_at

_CLOSED_MARKS = "xX->✓✔"  # done, cancelled, or moved elsewhere

_ITEM = re.compile(r"[\s>]*+(?:[-*+]|\d{1,9}[.)])\s++\[(.?)\]\s++(\S.*)")
_FENCE = re.compile(r"[ \t>]*+(?:[-*+][ \t]++)?(`{3,}+(?!.*`)|~{3,}+)(.*)")
_DUE = re.compile(
    r"(?:\b(?:due(?:[\s_-]?date|\son|\sby)?|deadline|by)(?![a-z])|[📅📆🗓]\ufe0f?|(?<!\w)@)[\s:=*_(\[{<]{0,8}",
    re.IGNORECASE,
)


class Checkbox(NamedTuple):
    line: int
    text: str
    is_open: bool
    due: date | None
    parse_warning: str
    """Why an apparent due date was rejected."""

    def is_overdue(self, today: date) -> bool:
        return self.is_open and self.due is not None and self.due < today


def iter_checkboxes(markdown: str) -> Iterator[Checkbox]:
    for line_number, line in _iter_prose_lines(markdown):
        if item := _ITEM.match(line):
            mark, text = item[1].strip() or " ", item[2].strip()
            if not mark.isdigit():  # "- [1] Knuth" is a reference
                yield Checkbox(line_number, text, mark not in _CLOSED_MARKS, *parse_deadline(text))


def parse_deadline(text: str) -> tuple[date | None, str]:
    """Return the due date and a parse warning. Only a date after a marker such as `due` counts."""
    parse_warning = ""
    for marker in _DUE.finditer(text):
        try:
            if parsed := parse_date_at(text, marker.end()):
                return parsed[0], ""
        except AmbiguousDateError as error:
            parse_warning = parse_warning or str(error)
    return None, parse_warning


def _iter_prose_lines(markdown: str) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line outside code fences and HTML comments.

    A fence or comment that is never closed is probably a typo, so it hides nothing.
    """
    fence, in_comment = "", False
    enclosed: list[tuple[int, str]] = []
    for line_number, line in enumerate(re.split(r"\r\n?|\n", markdown), 1):
        marker = _FENCE.match(line)
        if fence:
            if marker and marker[1].startswith(fence) and not marker[2].strip():
                fence = ""
        elif in_comment or line.lstrip().startswith("<!--"):
            in_comment = "-->" not in line
        elif marker:
            fence = marker[1]
        else:
            yield line_number, line
        if fence or in_comment:
            enclosed.append((line_number, line))
        else:
            enclosed.clear()
    yield from enclosed

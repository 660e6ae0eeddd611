"""Shortens a log record to the text that a notification's title shows."""

import re

from ..common.text import truncate_text
from .lines import parse_line
from .stack_traces import RootCause

MAX_TITLE_LENGTH = 98
"""A phone shows about 100 characters, which include the symbol of the severity."""
_MIN_TEXT_LENGTH = 40
_LEADING_FIELDS = re.compile(r"^(?:[\s:\]|-]|\[?\d[\d:.,/#TZ+-]{3,}\]?(?=\s)|\*\d+ |UTC\b|\[\d+\])+")
_EXCEPTION_PACKAGE = re.compile(r"^(?:[a-z_]\w*\.)+(?=[A-Z]\w*(?::|$))")


def format_alert_headline(check: str, quote: str, record_count: int) -> str:
    """Return the exception in `quote`, or else its message without the header, followed by `record_count`."""
    lines = quote.splitlines() or [""]
    text = RootCause(lines).cause or strip_leading_fields(parse_line(lines[0]).message) or lines[0]
    suffix = f" ({record_count:,} times)" if record_count > 1 else ""
    max_length = max(MAX_TITLE_LENGTH - len(f"{check}: {suffix}"), _MIN_TEXT_LENGTH)
    return truncate_text(_EXCEPTION_PACKAGE.sub("", " ".join(text.split())), max_length) + suffix


def strip_leading_fields(message: str) -> str:
    """Remove the punctuation, times and process ids that remain of the header before `message`."""
    return _LEADING_FIELDS.sub("", message) or message

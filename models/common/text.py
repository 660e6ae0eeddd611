"""Formatting helpers for user-facing text."""

import re

from .base import PulseError
from .masking import mask_prefix

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def truncate_text(text: str, limit: int) -> str:
    """Truncate `text` to at most `limit` characters, ending in an ellipsis if shortened.

    Text that exceeds `limit` is masked first, because a partial secret is no longer recognizable.
    """
    if len(text) > limit:
        text = mask_prefix(text, limit)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def remove_control_characters(text: str) -> str:
    """Remove all control characters except tabs and newlines."""
    return _CONTROL_CHARACTERS.sub("", text)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_user_error(error: BaseException) -> str:
    """Return the message of a `PulseError`, or the type and message of any other exception."""
    return str(error) if isinstance(error, PulseError) else format_exception(error)


def format_exception(error: BaseException) -> str:
    """Format `error` as one line that starts with its type."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

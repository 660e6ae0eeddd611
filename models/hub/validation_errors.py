"""Formats validation errors for JSON documents and requests."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from pydantic_core import ErrorDetails

_MAX_KEY_LENGTH = 100
_REASONS = {
    "missing": "this key is required",
    "dict_type": "this should be an object, in braces",
    "model_type": "this should be an object, in braces",
    "path_type": "this should be a path, in quotes",
}


def describe_error(error: ErrorDetails) -> tuple[str, str]:
    """Return the dotted key path of `error`, and its reason."""
    key = ".".join(str(part) for part in error["loc"] if part != "[key]")
    reason = _REASONS.get(error["type"], error["msg"])
    return key, reason.removeprefix("Value error, ").replace("Input should", "this should")


def find_typo(words: Iterable[str], known: Collection[str], noun: str = "key") -> str:
    """Return an error for the first near miss of a `known` word, or "". Other unknown words are allowed."""
    for word in words:
        if word not in known:
            spellings = {name.lower(): name for name in known}
            if matches := get_close_matches(word[:_MAX_KEY_LENGTH].lower(), spellings, n=1, cutoff=0.85):
                return f"unknown {noun} {word!r}; did you mean {spellings[matches[0]]!r}?"
    return ""

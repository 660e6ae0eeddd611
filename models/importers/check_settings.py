"""Builds the settings that the Gatus and Uptime Kuma importers share."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby
from urllib.parse import urlsplit

from .plan import Settings, format_seconds
from .secret_values import UnsupportedError

HTTP_STATUSES = frozenset(range(100, 600))
RECORD_CHARACTER = r'(?:[^"\\]|\\.)'
"""Matches one character of a record in `text(values)`, which is a JSON array."""

_IDENTIFIER = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,18})(?:\.\d{0,18}[1-9])?", re.ASCII)


def format_statuses(statuses: Collection[int]) -> list[int | str]:
    """Return `statuses` as single codes and ranges."""
    if not statuses:
        raise UnsupportedError("it accepts no HTTP status")
    groups = groupby(enumerate(sorted(statuses)), lambda pair: pair[1] - pair[0])
    runs = ([status for _, status in pairs] for _, pairs in groups)
    return [f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs]


def build_status_settings(statuses: list[int | str], follow_redirects: bool) -> Settings:
    """Set `follow_redirects` only if it differs from its default, which depends on `status`."""
    default = not any(str(status).startswith("3") for status in statuses)
    return {
        "status": statuses if statuses[1:] else statuses[0],
        "follow_redirects": None if follow_redirects == default else follow_redirects,
    }


def build_expiry_settings(seconds: float) -> Settings:
    limit = format_seconds(max(seconds, 1))
    return {"warn_within": limit, "error_within": limit}


def format_path(steps: Iterable[str | int]) -> str:
    """Format object keys and array indexes as the path of a condition, starting with `$`."""
    return "$" + "".join(
        f".{step}" if isinstance(step, str) and _IDENTIFIER.fullmatch(step) else f"[{format_string(step)}]"
        for step in steps
    )


def format_string(value: str | int) -> str:
    """Format a literal of a condition. Single quotes need no escapes, in the condition or in TOML."""
    is_plain = isinstance(value, str) and "'" not in value and value.isprintable()
    return f"'{value}'" if is_plain else json.dumps(value, ensure_ascii=False)


def format_literal(text: str) -> str:
    """Format `text` as the number or boolean that it spells, or else as a string."""
    return text if _NUMBER.fullmatch(text) or text in ("true", "false") else format_string(text)


def escape_record_text(text: str) -> str:
    return re.escape(json.dumps(text, ensure_ascii=False)[1:-1])


def build_record_condition(record_type: str, pattern: str, is_negated: bool = False) -> str:
    """Return a condition that `pattern` matches at the start of some DNS record. `"` is the record's end."""
    priority = r"\d+ " if record_type == "MX" else ""
    expression = rf'^\[(?:"{RECORD_CHARACTER}*",)*"{priority}{pattern}'
    return f"text(values) {'not ' if is_negated else ''}matches {format_string(expression)}"


def split_address(url: str) -> tuple[str, int | None]:
    """Return the host and the port of `url`."""
    try:
        parts = urlsplit(url)
        return parts.hostname or "", parts.port
    except ValueError:
        raise UnsupportedError("the URL has an invalid host or port") from None

"""Assertions on the status of an HTTP response."""

import re
from typing import Annotated, cast

from pydantic import BeforeValidator


def _parse_statuses(value: object) -> tuple[str, ...]:
    items = cast(list[object], value) if isinstance(value, list | tuple) else str(value).split(",")
    statuses = tuple("".join(str(item).lower().split()).replace("!=", "!") for item in items)
    if not statuses or not all(map(_expand_status, statuses)):
        raise ValueError(
            f'{value!r} is not an HTTP status; write it like 200, "2xx", "!503" or ["200-299", 401]'
        )
    return statuses


def _expand_status(status: str) -> range:
    status = status.removeprefix("!")
    if re.fullmatch(r"[1-5]xx", status):
        return range(int(status[0]) * 100, int(status[0]) * 100 + 100)
    match = re.fullmatch(r"([1-5]\d\d)(?:-([1-5]\d\d))?", status)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


Statuses = Annotated[tuple[str, ...], BeforeValidator(_parse_statuses)]


def _split_statuses(statuses: Statuses) -> tuple[list[str], list[str]]:
    """Return the accepted statuses, and the excluded ones without their `!`."""
    accepted = [status for status in statuses if not status.startswith("!")]
    return accepted, [status[1:] for status in statuses if status.startswith("!")]


def matches_status(statuses: Statuses, code: int) -> bool:
    accepted, excluded = _split_statuses(statuses)
    is_accepted = not accepted or any(code in _expand_status(status) for status in accepted)
    return is_accepted and not any(code in _expand_status(status) for status in excluded)


def format_statuses(statuses: Statuses) -> str:
    accepted, excluded = _split_statuses(statuses)
    return (" or ".join(accepted) or "any status") + (f" except {', '.join(excluded)}" if excluded else "")

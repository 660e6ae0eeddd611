"""Parses durations in Go's syntax, which Gatus uses. Unlike Pulse's syntax, it has zero and `ns`."""

import re

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS_S)})")
_MAX_LENGTH = 50


def parse_go_duration(text: str) -> float | None:
    """Return the seconds in a duration such as `1h30m` or `0`, or None if `text` is not one."""
    if text != "0" and (not 0 < len(text) <= _MAX_LENGTH or _TERM.sub("", text)):
        return None
    return sum(float(amount) * _UNITS_S[unit] for amount, unit in _TERM.findall(text))

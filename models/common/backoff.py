"""Capped exponential backoff."""

from datetime import timedelta

_MAX_EXPONENT = 20
"""Keeps `initial * 2**attempt` within the range of `timedelta`."""


def compute_backoff[T: (float, timedelta)](attempt: int, initial: T, maximum: T) -> T:
    """Return `initial` doubled `attempt` times, at most `maximum`. The first attempt is 0."""
    return min(initial * (1 << min(max(attempt, 0), _MAX_EXPONENT)), maximum)

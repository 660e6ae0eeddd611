"""Forecasts when a resource that is being used up runs out."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import combinations
from statistics import median

from ..common.times import DAY, MINUTE

MIN_SAMPLES = 5

MIN_HISTORY = 30 * MINUTE

MAX_FORECAST = 90 * DAY


def estimate_time_to_full(samples: Sequence[tuple[datetime, float]]) -> timedelta | None:
    """Extrapolate free space `samples`, oldest first. Return None without enough history or a trend."""
    if len(samples) < MIN_SAMPLES:
        return None
    (start, initial_free), (end, free) = samples[0], samples[-1]
    if end - start < MIN_HISTORY or free <= 0:
        return None
    # The median of all pairwise rates (Theil-Sen) is robust to spikes. Each half must also lose space, or one
    # large copy would look like a trend; so must the whole series, or a nightly sawtooth would.
    middle = len(samples) // 2
    if min(_compute_fill_rate(samples[: middle + 1]), _compute_fill_rate(samples[middle:])) <= 0:
        return None
    fill_rate = min(_compute_fill_rate(samples), (initial_free - free) / (end - start).total_seconds())
    if fill_rate * MAX_FORECAST.total_seconds() < free:
        return None
    return timedelta(seconds=free / fill_rate)


def _compute_fill_rate(samples: Sequence[tuple[datetime, float]]) -> float:
    pairs = combinations(samples, 2)
    rates = [(old - new) / (end - start).total_seconds() for (start, old), (end, new) in pairs if end > start]
    return median(rates or [0])

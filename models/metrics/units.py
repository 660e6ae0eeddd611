"""The unit of a metric, which follows from its name, as in `latency_ms` or `gb_free /home`."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ..common.quantities import format_size


def format_number(value: float) -> str:
    """Format with three significant digits, or as an integer if it has more."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


class MetricUnit(NamedTuple):
    symbol: str = ""
    min_change: float = 0
    """A smaller deviation has no practical meaning, and is never an anomaly."""
    is_clock: bool = False
    """The metric counts time, so anomaly detection does not apply."""
    formatter: Callable[[float], str] | None = None

    def format_value(self, value: float) -> str:
        return self.formatter(value) if self.formatter else format_number(value) + self.symbol

    def format_range(self, low: float, high: float) -> str:
        if (end := self.format_value(high)) == self.format_value(low):
            return end
        return f"{(self.formatter or format_number)(low)} to {end}"


_UNITS_BY_WORD = {
    "ms": MetricUnit(" ms", min_change=25),
    "seconds": MetricUnit(" s"),
    "percent": MetricUnit("%", min_change=5),
    "bytes": MetricUnit(min_change=10e6, formatter=format_size),
    "gb": MetricUnit(" GB", min_change=0.5),
    "celsius": MetricUnit(" °C", min_change=10),
    "load": MetricUnit(min_change=1),
    "hours": MetricUnit(" h", is_clock=True),
    "days": MetricUnit(" d", is_clock=True),
    "timestamp": MetricUnit(is_clock=True),
}
_WORDS_OMITTED_FROM_LABELS = {"ms", "seconds", "bytes", "percent", "gb", "hours"}


@lru_cache(maxsize=4096)
def get_unit(metric: str) -> MetricUnit:
    words = metric.partition(" ")[0].casefold().split("_")
    return next((_UNITS_BY_WORD[word] for word in words if word in _UNITS_BY_WORD), MetricUnit())


def format_metric_label(metric: str) -> str:
    """Return the name without its unit: `latency` for `latency_ms`, `free /home` for `gb_free /home`."""
    name, _, part = metric.partition(" ")
    words = [word for word in re.split("_+", name) if word not in _WORDS_OMITTED_FROM_LABELS]
    return " ".join([*words, part]).strip() or metric

"""An anomaly, and its description in numbers."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from ..common.times import DAY, HOUR, MINUTE, format_duration
from .units import format_metric_label, get_unit

ANOMALY_EVENT = "anomaly.detected"


class AnomalyKind(StrEnum):
    SPIKE = "spike"
    LEVEL_SHIFT = "level_shift"
    VARIANCE = "variance"
    DAILY_PATTERN = "daily_pattern"
    WEEKLY_PATTERN = "weekly_pattern"
    UNSEEN_VALUE = "unseen_value"
    """Inside the usual range, but between the levels that the metric has had."""
    GROWTH = "growth"


@dataclass(frozen=True)
class Anomaly:
    time: datetime
    kind: AnomalyKind
    value: float
    """For `VARIANCE`, the median difference between consecutive samples."""
    usual_low: float
    usual_high: float
    """For `GROWTH`, the usual range is the first value of the trend and the limit."""
    is_seasonal: bool = False
    """Whether the usual range is that of this time of the day or week."""
    time_to_limit: timedelta | None = None

    @property
    def deviation(self) -> float:
        return abs(self.value - (self.usual_low + self.usual_high) / 2)

    @property
    def event_data(self) -> dict[str, str | float]:
        return {
            "kind": self.kind,
            "value": self.value,
            "usual_low": self.usual_low,
            "usual_high": self.usual_high,
        }

    def format_message(self, metric: str) -> str:
        """Return a description such as `latency 840 ms; usually 40 to 90 ms at this hour`."""
        label, unit = format_metric_label(metric), get_unit(metric)
        value, usual = unit.format_value(self.value), unit.format_range(self.usual_low, self.usual_high)
        if self.time_to_limit is not None:
            start, limit = unit.format_value(self.usual_low), unit.format_value(self.usual_high)
            forecast = format_forecast(self.time_to_limit)
            return f"{label} grew from {start} to {value}; it reaches {limit} in about {forecast}"
        match self.kind:
            case AnomalyKind.VARIANCE:
                return f"{label} varies by {value} between samples; usually by {usual}"
            case AnomalyKind.UNSEEN_VALUE:
                return f"{label} {value}, a level not seen before within its range of {usual}"
            case AnomalyKind.WEEKLY_PATTERN:
                return f"{label} {value}; usually {usual} at this hour on {self.time:%A}s"
            case _:
                verb = " shifted to" if self.kind is AnomalyKind.LEVEL_SHIFT else ""
                return f"{label}{verb} {value}; usually {usual}{' at this hour' * self.is_seasonal}"


def format_forecast(duration: timedelta) -> str:
    """Round to whole days, hours or minutes, since a forecast is not more precise than that."""
    unit = DAY if duration > 2 * DAY else HOUR if duration > 2 * HOUR else MINUTE
    return format_duration(max(round(duration / unit), 1) * unit)

"""Builds recurring maintenance windows."""

from collections.abc import Sequence
from datetime import date, datetime

from ..common.times import DAY, SECOND, parse_time_of_day
from .plan import Settings
from .secret_values import UnsupportedError


def build_recurring_window(start: str, duration_s: float, days: Sequence[str], zone: str | None) -> Settings:
    """Return a window that starts at the time of day `start` on `days`, or daily if `days` is empty."""
    try:
        start_time = datetime.combine(date.min, parse_time_of_day(start))
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    if not 1 <= duration_s <= DAY.total_seconds():
        raise UnsupportedError("the duration of a recurring window must be between 1 s and 24 h")
    end_time = start_time + min(duration_s * SECOND, DAY - SECOND)  # `end` must differ from `start`
    end = f"{end_time:%H:%M:%S}".removesuffix(":00")
    return {"start": f"{start_time:%H:%M}", "end": end, "days": list(days), "timezone": zone}

"""Maintenance windows, which suppress alerts."""

import re
from contextlib import suppress
from datetime import date, datetime, time, tzinfo
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from ..common.base import ConfigSection, coerce_to_list
from ..common.times import DAY, DailyWindow, TimeOfDay, Zone, parse_time_of_day, parse_weekday

_Weekday = Annotated[int, BeforeValidator(parse_weekday)]


def _parse_boundary(value: object) -> datetime | time:
    if isinstance(value, datetime):
        return value
    if match := re.fullmatch(r"(\d{4}-\d\d-\d\d)(?:[ T]+(.+))?", str(value).strip()):
        with suppress(ValueError):
            return datetime.fromisoformat(match[0])
        boundary = datetime.combine(date.fromisoformat(match[1]), parse_time_of_day(match[2]))
        return boundary + DAY if match[2] == "24:00" else boundary
    return parse_time_of_day(value)


class MaintenanceWindow(ConfigSection):
    """A period in which alerts are suppressed. A failure that recovers within it sends no notification."""

    start: Annotated[datetime | TimeOfDay, BeforeValidator(_parse_boundary)]
    """A time of day for a recurring window, or a date and time for a one-time window."""
    end: Annotated[datetime | TimeOfDay, BeforeValidator(_parse_boundary)]
    """In the same format as `start`."""
    days: Annotated[tuple[_Weekday, ...], BeforeValidator(coerce_to_list)] = ()
    """The weekdays on which a recurring window starts. Default: every day."""
    timezone: Zone | None = None
    """The time zone of `start`, `end` and `days`. Default: that of the configuration."""
    checks: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ("*",)
    """Names or globs."""

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if isinstance(self.start, datetime) != isinstance(self.end, datetime):
            raise ValueError("start and end must both be times of day, or both have a date")
        if self.start == self.end != time(0):  # 00:00 to 24:00 is the whole day
            raise ValueError("start and end are the same")
        if isinstance(self.start, datetime) and isinstance(self.end, datetime):
            if self.days:
                raise ValueError("days requires start and end to be times of day")
            if self.end.astimezone() < self.start.astimezone():
                raise ValueError("end is before start")
        return self

    def is_active_for(self, check: str, now: datetime, zone: tzinfo) -> bool:
        if not any(fnmatchcase(check, pattern) for pattern in self.checks):
            return False
        zone = self.timezone or zone
        if isinstance(self.start, datetime) and isinstance(self.end, datetime):
            start, end = (at if at.tzinfo else at.replace(tzinfo=zone) for at in (self.start, self.end))
            return start <= now < end
        day = DailyWindow.model_construct(start=self.start, end=self.end).get_start_date(now, zone)
        return day is not None and (not self.days or day.weekday() in self.days)

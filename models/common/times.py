"""Parsers, formatters and field types for durations, times of day, time zones and daily windows."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones
lazy from email.utils import parsedate_to_datetime

from pydantic import BeforeValidator, PlainSerializer, field_serializer, model_validator

from .base import ConfigSection

SECOND, MINUTE, HOUR, DAY = (timedelta(seconds=count) for count in (1, 60, 3600, 86400))
MAX_DURATION = 3660 * DAY

_UNIT_SPELLINGS = {
    SECOND / 1000: "ms millisecond milliseconds",
    SECOND: "s sec secs second seconds",
    MINUTE: "m min mins minute minutes",
    HOUR: "h hr hrs hour hours",
    DAY: "d day days",
    7 * DAY: "w wk week weeks",
}
_UNITS = {name: length for length, names in _UNIT_SPELLINGS.items() for name in names.split()}
_TERM = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)(?:\s*,|\s+and\b)?\s*")
_TIME_OF_DAY = re.compile(r"(\d{1,2})(?:[:.](\d\d)(?::(\d\d))?)?\s*(?:([ap])\.?m\.?)?")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NAMED_TIMES = {"noon": time(12), "midnight": time(0), "24:00": time(0), "24:00:00": time(0)}


def get_utc_now() -> datetime:
    return datetime.now(UTC)


def parse_duration(value: object) -> timedelta:
    """Parse `90s`, `1h30m` or `2 hours`. An int or float is a number of seconds."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        text = str(value).strip().lower()
        terms: list[tuple[str, str]] = _TERM.findall(text[:100])
        if not terms or _TERM.sub("", text, count=len(terms)) or any(unit not in _UNITS for _, unit in terms):
            raise ValueError(f"{value!r} is not a duration; write it with a unit, like 90s, 30m or 1h30m")
        seconds = sum(float(amount) * _UNITS[unit].total_seconds() for amount, unit in terms)
    if not 0.001 <= seconds <= MAX_DURATION.total_seconds():
        raise ValueError(f"{value!r} is out of range; a duration must be between 1 ms and 10 years")
    return timedelta(seconds=seconds)


def parse_time_or_age(text: str, zone: tzinfo) -> datetime:
    """Parse an age like `15m`, or an ISO time that defaults to `zone`. A time before 1970 becomes 1970."""
    with suppress(ValueError):
        return get_utc_now() - parse_duration(text)
    parsed = datetime.fromisoformat(text)
    return max(parsed if parsed.tzinfo else parsed.replace(tzinfo=zone), datetime.fromtimestamp(0, UTC))


def parse_time_of_day(value: object) -> time:
    """Parse `9:00`, `09:00`, `9am` or `9:30 PM`. `24:00` is midnight."""
    if isinstance(value, time):
        return value
    text = str(value).strip().lower()
    if text in _NAMED_TIMES:
        return _NAMED_TIMES[text]
    if match := _TIME_OF_DAY.fullmatch(text):
        hour, minute, second = (int(group or 0) for group in match.group(1, 2, 3))
        if match[4] and 1 <= hour <= 12:
            hour = hour % 12 + (12 if match[4] == "p" else 0)
        elif match[4] or not match[2]:
            hour = -1  # "13pm" is invalid, and a bare "9" is ambiguous
        if 0 <= hour < 24 and minute < 60 and second < 60:
            return time(hour, minute, second)
    raise ValueError(f"{value!r} is not a time of day; write it like 09:00, 21:30 or 9am")


def parse_weekday(value: object) -> int:
    """Parse a weekday into its index: `mon`, `Monday` and `mondays` are 0."""
    word = str(value).strip().lower().removesuffix("s")
    for index, name in enumerate(_WEEKDAYS):
        if len(word) >= 3 and name.startswith(word):
            return index
    raise ValueError(f"{value!r} is not a day of the week; write it like mon or Monday")


def parse_zone(value: object) -> ZoneInfo:
    if isinstance(value, ZoneInfo):
        return value
    name = str(value).strip().replace(" ", "_")
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        # Listing the zones scans the tz database, so it is done only if the exact name fails.
        for zone_name in available_timezones():
            if zone_name.lower() == name.lower():
                return ZoneInfo(zone_name)
    raise ValueError(f"{value!r} is not a time zone; write it like Europe/Berlin or UTC")


def parse_retry_after(header: str) -> timedelta | None:
    """Parse an HTTP `Retry-After` header: seconds, possibly fractional, or a date."""
    with suppress(ValueError, OverflowError):
        return timedelta(seconds=float(header))
    with suppress(ValueError, TypeError):
        return parsedate_to_datetime(header) - get_utc_now()
    return None


def to_aware_datetime(value: date, zone: tzinfo) -> datetime:
    """Convert `value` to a datetime in `zone`. A date becomes midnight; a naive time is local."""
    timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    return timestamp.astimezone(zone) if timestamp.tzinfo else timestamp.replace(tzinfo=zone)


def format_duration(duration: timedelta) -> str:
    """Format `duration` in its two largest units: `45 s`, `3 h 20 min`."""
    remainder = round(abs(duration).total_seconds())
    terms: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, remainder = divmod(remainder, size)
        if count or terms:
            terms.append(f"{count} {unit}" if count else "")
    return " ".join(filter(None, terms[:2])) or f"{abs(duration).total_seconds():.2g} s"


def format_timestamp(timestamp: datetime, now: datetime, zone: tzinfo) -> str:
    """Format `timestamp` in `zone`: with its weekday if within 6 days of `now`, otherwise with its date."""
    pattern = "%a %H:%M" if abs(timestamp - now) < 6 * DAY else "%Y-%m-%d %H:%M"
    return timestamp.astimezone(zone).strftime(pattern)


_SECONDS_SERIALIZER = PlainSerializer(lambda value: value.total_seconds(), float, when_used="json")
Duration = Annotated[timedelta, BeforeValidator(parse_duration), _SECONDS_SERIALIZER]
TimeOfDay = Annotated[time, BeforeValidator(parse_time_of_day)]
Zone = Annotated[ZoneInfo, BeforeValidator(parse_zone)]


class DailyWindow(ConfigSection):
    """A daily time window. It spans midnight if `end` is before `start`."""

    start: TimeOfDay
    """The start time."""
    end: TimeOfDay
    """The end time. If before `start`, it is on the next day."""
    timezone: Zone | None = None
    """Default: the top-level `timezone`."""

    @model_validator(mode="wrap")
    @classmethod
    def _validate_bounds(cls, raw_value: object, handler: Callable[[object], Self]) -> Self:
        window = handler(raw_value)
        is_whole_day = isinstance(raw_value, dict) and str(raw_value["end"]).strip().startswith("24:00")  # pyright: ignore[reportUnknownArgumentType]
        if window.start == window.end and not is_whole_day and not isinstance(raw_value, cls):
            raise ValueError("start and end are the same; for the whole day, write 00:00 to 24:00")
        return window

    @field_serializer("end", when_used="json")
    def _serialize_end(self, end: time) -> str:
        return "24:00" if end == self.start else end.isoformat()

    def get_bounds(self, day: date, zone: tzinfo) -> tuple[datetime, datetime]:
        """Return the UTC start and end of the window that starts on `day`."""
        zone = self.timezone or zone
        start = datetime.combine(day, self.start, zone)
        end = datetime.combine(day + DAY if self.end <= self.start else day, self.end, zone)
        return start.astimezone(UTC), end.astimezone(UTC)

    def get_start_date(self, now: datetime, zone: tzinfo) -> date | None:
        """Return the start date of the window that contains `now`, or None if outside the window."""
        today = now.astimezone(self.timezone or zone).date()
        for day in (today, today - DAY):
            start, end = self.get_bounds(day, zone)
            if start <= now < end:
                return day
        return None

    def get_end_time(self, now: datetime, zone: tzinfo) -> datetime | None:
        day = self.get_start_date(now, zone)
        return self.get_bounds(day, zone)[1] if day else None

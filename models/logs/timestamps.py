"""Parses the timestamp of a log line in the common formats."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

from ..common.times import DAY, HOUR
from .levels import MAX_HEADER_LENGTH

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<name>(?i:{'|'.join(_MONTHS)}))[a-z]{{0,6}}"
_FRACTION = re.compile(r"[.,:]\d{1,9}")
_TIME_OF_DAY = (
    rf"(?P<hour>\d\d?)[:.](?P<minute>\d\d?)(?:[:.](?P<second>\d\d?))?(?!\d)(?:{_FRACTION.pattern})?"
    r"(?: ?(?P<meridiem>[AP]M)\b)?(?: ?(?P<zone>Z\b|UTC\b|GMT\b|[+-][01]\d:?[0-5]\d\b))?"
)
_FORMATS = [
    re.compile(rf"(?<![\w.]){form}")
    for form in (
        rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)[T _,;|\t-]{{1,3}}{_TIME_OF_DAY}",
        rf"(?P<day>\d\d?)[-/ ]{_MONTH}[-/ ](?P<year>\d{{4}})[: ]{_TIME_OF_DAY}",
        rf"{_MONTH} {{1,2}}(?P<day>\d\d?),? (?P<year>\d{{4}}),? {_TIME_OF_DAY}",
        rf"{_MONTH} {{1,2}}(?P<day>\d\d?) {_TIME_OF_DAY}(?:(?: [A-Z]{{3,4}})? (?P<year>(?:19|20)\d\d)\b)?",
        rf"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d{{4}})[ ,|-]{{1,3}}{_TIME_OF_DAY}",
        rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.](?P<year>\d{{4}})[ ,|-]{{1,3}}{_TIME_OF_DAY}",
        rf"(?P<year>\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d) {_TIME_OF_DAY}",
        rf"[IWEF]?(?P<year>(?:20)?\d\d)(?P<month>\d\d)(?P<day>\d\d)[T _-]{{1,2}}{_TIME_OF_DAY}",
        r"(?P<year>(?:20)?\d\d)(?P<month>\d\d)(?P<day>\d\d)[T _-]?(?P<hour>\d\d)(?P<minute>\d\d)"
        r"(?P<second>\d\d)(?!\d)(?<![\d]{13})",
        r"(?P<year>20\d\d)(?P<month>\d\d)(?P<day>\d\d)(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?!\d)",
        rf"(?:[IWEF](?=\d{{4}}))?(?P<month>\d\d)[-/.]?(?P<day>\d\d) (?=\d\d:){_TIME_OF_DAY}",
        r"(?<!-)(?P<epoch>(?:1\d|2[01])\d{8})(?:\d{3}){0,3}(?!\w)",
        rf"(?<!:)(?=\d\d:\d\d:\d\d(?!:\w\w:)){_TIME_OF_DAY}",
        r"^\[ *(?P<epoch>\d{1,9})\.\d{6}\]",  # kernel timestamps are seconds since boot
    )
]


class Timestamp(NamedTuple):
    time: datetime
    match: re.Match[str]


def parse_timestamp(text: str, after: datetime, zone: tzinfo) -> datetime | None:
    timestamp = find_timestamp(text, after, zone)
    return timestamp.time if timestamp else None


def find_timestamp(text: str, after: datetime, zone: tzinfo) -> Timestamp | None:
    """Return the first timestamp in the leading fields of `text`, to the second.

    A missing year or date defaults to the first that puts the timestamp near or past `after`.
    """
    best: Timestamp | None = None
    start = MAX_HEADER_LENGTH
    # Most lines start with their timestamp, and matching there is much cheaper than searching.
    leading = next((pattern for pattern in _FORMATS if pattern.match(text, text.startswith("["))), None)
    for pattern in (leading, *_FORMATS) if leading else _FORMATS:
        # Once a timestamp is found, only a match that starts further left can replace it.
        match = pattern.search(text, 0, start + 40)
        if match and match.start() < start and (time := convert_match(match, after, zone)):
            best, start = Timestamp(time, match), match.start()
            if start <= 1:
                break
    return best


def convert_match(match: re.Match[str], after: datetime, zone: tzinfo) -> datetime | None:
    """Return the time in a match of a timestamp format, or None if a field is out of range."""
    try:
        return _build_datetime(match.groupdict(), after, zone)
    except ValueError, OverflowError:
        return None


def find_seconds_span(match: re.Match[str]) -> tuple[int, int]:
    """Return the span of `match` that does not affect the minute: the seconds and their fraction, if any."""
    if "epoch" in match.re.groupindex:  # its last digit never changes the minute
        return match.end("epoch") - 1, match.end()
    if "second" not in match.re.groupindex or not match["second"]:
        return match.end(), match.end()
    fraction = _FRACTION.match(match.string, match.end("second"), match.end())
    return match.start("second"), fraction.end() if fraction else match.end("second")


def _build_datetime(parts: dict[str, str | None], after: datetime, zone: tzinfo) -> datetime:
    def get_int(name: str) -> int:
        return int(parts.get(name) or 0)

    if "epoch" in parts:
        return datetime.fromtimestamp(get_int("epoch"), UTC)
    if offset := parts.get("zone"):
        hours, minutes = (0, 0) if offset.isalpha() else (int(offset[1:3]), int(offset[-2:]))
        zone = timezone(timedelta(hours=hours, minutes=minutes) * (-1 if offset[0] == "-" else 1))
    hour = get_int("hour")
    if meridiem := parts.get("meridiem"):
        hour = hour % 12 + 12 * (meridiem == "PM")
    time_parts = (hour, get_int("minute"), get_int("second"))

    if "day" not in parts:
        earliest = (after - HOUR).astimezone(zone)
        timestamp = datetime(earliest.year, earliest.month, earliest.day, *time_parts, tzinfo=zone)
        return (timestamp if timestamp >= earliest else timestamp + DAY).astimezone(UTC)
    month = _MONTHS.index(name.lower()) + 1 if (name := parts.get("name")) else get_int("month")
    if parts.get("year"):
        year = get_int("year") + (2000 if get_int("year") < 100 else 0)
        if not 1970 <= year < 2200:
            raise ValueError(f"year {year} is out of range")
    else:
        earliest = after - 31 * DAY
        year = earliest.year + ((month, get_int("day")) < (earliest.month, earliest.day))
        if (month, get_int("day")) == (2, 29) and year % 4:
            return datetime(year, 3, 1, *time_parts, tzinfo=zone).astimezone(UTC)
    return datetime(year, month, get_int("day"), *time_parts, tzinfo=zone).astimezone(UTC)

"""Parses dates in notes and program output. The year is required, since no user can be prompted for it."""

import re
from contextlib import suppress
from datetime import date, datetime

from .times import parse_time_of_day

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_SHORT_MONTHS = tuple(month[:3] for month in _MONTHS)

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,?\s+)?"
_MONTH = rf"(?P<month>(?:{'|'.join(_SHORT_MONTHS)})[a-z]{{0,6}})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4})"
_DATE_FORMATS = [
    re.compile(rf"{_WEEKDAY}{pattern}(?!\d)", re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<day>\d\d?)\.\s?(?P<month>\d\d?)\.\s?{_YEAR}",
        rf"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]{_YEAR}",
        rf"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/]{_YEAR}",
        rf"{_DAY}(?:\.?\s+(?:of\s+)?|-){_MONTH}(?:,?\s+|-){_YEAR}",
        rf"{_MONTH}\s+{_DAY},?\s+{_YEAR}",
    )
]
_NAMED_MONTH = rf"(?:{'|'.join([*_MONTHS, 'sept', *_SHORT_MONTHS])})"
_DATE_WITHOUT_YEAR = re.compile(
    rf"{_WEEKDAY}(?:\d\d?([-/.])\d\d?\1\d\d|{_DAY}\.?\s+{_NAMED_MONTH}"
    rf"|{_NAMED_MONTH}\.?\s+\d\d?(?:st|nd|rd|th)?)\b",
    re.IGNORECASE,
)
_TIME = re.compile(r",?\s+(?:at\s+)?(?P<clock>.+?)\s?(?P<zone>Z|UTC|GMT|[+-]\d\d:?\d\d)?", re.IGNORECASE)
_MAX_DATETIME_LENGTH = 100


class AmbiguousDateError(ValueError):
    """The text looks like a date but does not identify exactly one day."""


def parse_date_at(text: str, start: int = 0) -> tuple[date, int] | None:
    """Return the date at index `start` and its end index, or None. May raise `AmbiguousDateError`."""
    matches = [match for pattern in _DATE_FORMATS if (match := pattern.match(text, start))]
    if not matches:
        if match := _DATE_WITHOUT_YEAR.match(text, start):
            raise AmbiguousDateError(f"{match[0]!r} needs a four-digit year")
        return None
    days = sorted({day for match in matches if (day := _build_date(match))})
    matched_text = matches[0][0]
    if not days:
        raise AmbiguousDateError(f"{matched_text!r} is not a valid date")
    if len(days) > 1:
        alternatives = " or ".join(f"{candidate.day} {candidate:%B}" for candidate in days)
        raise AmbiguousDateError(f"{matched_text!r} could be {alternatives}; write it like {days[0]}")
    return days[0], matches[0].end()


def parse_date_or_datetime(text: str) -> date:
    """Parse all of `text` as a date with an optional time and UTC offset, or raise `ValueError`."""
    for parse in (date.fromisoformat, datetime.fromisoformat):
        with suppress(ValueError):
            return parse(text.upper())
    if len(text) > _MAX_DATETIME_LENGTH or not (parsed := parse_date_at(text)):
        raise ValueError(text)
    day, end = parsed
    if end == len(text):
        return day
    if not (time_match := _TIME.fullmatch(text, end)):
        raise ValueError(text)
    zone = time_match["zone"] or ""
    offset = "Z" if zone.isalpha() else zone
    return datetime.fromisoformat(f"{day}T{parse_time_of_day(time_match['clock'])}{offset}")


def _build_date(match: re.Match[str]) -> date | None:
    month = match["month"]
    with suppress(ValueError):
        month_number = int(month) if month.isdigit() else _SHORT_MONTHS.index(month[:3].lower()) + 1
        return date(int(match["year"]), month_number, int(match["day"]))
    return None

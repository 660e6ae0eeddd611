"""Parses a CSV column of times: ISO 8601, Unix time, spreadsheet serial numbers and regional formats."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Any, Literal

lazy import dateparser  # slow to import, and only month names and zone abbreviations need it

from ..common.base import PulseError
from ..common.times import DAY, parse_time_of_day

type DateOrder = Literal["dmy", "mdy"]

_NUMERIC_DATE = re.compile(r"(?<![\d.])(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?!\d|\.\d)")
_NAMED_MONTH_DATE = re.compile(
    r"\b\d\d?(?:st|nd|rd|th|\.)?[-/ ][^\W\d]{3,10}\.?,?[-/ ]\d\d|[^\W\d]{3,10}\.? +\d\d?\w{0,2},? .*\d{4}"
)
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d(?:T\d{4}.*|[0-2]\d[0-5]\d(?:[0-5]\d)?)?")
_CLOCK = re.compile(
    r"(?:T|:|\bat |@ )?(?<!\d)(?P<clock>\d\d?:\d\d(?::\d\d)?|(?<= )\d\d?\.\d\d\.\d\d$)"
    r"(?P<fraction>[.,]\d+)?\s*(?P<meridiem>[AaPp]\.?[Mm]\b\.?)?"
    r"\s*(?:(?:UTC|GMT)?(?P<offset>[-+]\d\d(?::?\d\d)?)(?: [A-Z]+| \(.*\))?|(?P<zone>Z|[A-Z]{3,5})\b)?"
)
_NUMERIC_TIME = re.compile(r"\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_SPREADSHEET_DAYS = range(30_000, 70_000)
_UNIX_TIME_DIVISORS = (1, 1e3, 1e6, 1e9)
_MIN_UNIX_TIME_S, _MAX_UNIX_TIME_S = 6e8, 4e9


def has_date(text: str) -> bool:
    if len(text) > 80:
        return False
    return bool(_NUMERIC_DATE.search(text) or _NAMED_MONTH_DATE.search(text) or _COMPACT_DATE.fullmatch(text))


def is_time_of_day(text: str) -> bool:
    return bool(_CLOCK.fullmatch(text))


def is_numeric_time(text: str) -> bool:
    """Return whether `text` is in the range of Unix times or of spreadsheet serial numbers."""
    if not _NUMERIC_TIME.fullmatch(text):
        return False
    number = float(text.replace(",", "."))
    return _SPREADSHEET_DAYS.start <= number < _SPREADSHEET_DAYS.stop or any(
        _MIN_UNIX_TIME_S <= number / divisor < _MAX_UNIX_TIME_S for divisor in _UNIX_TIME_DIVISORS
    )


def parse_times(cells: Mapping[int, str], zone: tzinfo, order: DateOrder | None) -> dict[int, datetime]:
    """Parse `cells`, which are keyed by line number. A time without an offset is in `zone`."""
    order = order or _infer_date_order(cells)
    times: dict[int, datetime] = {}
    for line, text in cells.items():
        try:
            parsed = _parse_time(text, order)
            times[line] = parsed.astimezone(zone) if parsed.tzinfo else parsed.replace(tzinfo=zone)
        except ValueError, OverflowError, OSError:
            raise PulseError(
                f"line {line}: {text[:60]!r} is not a valid time; write it like 2024-02-01 13:30:00"
            ) from None
    return times


def _infer_date_order(cells: Mapping[int, str]) -> DateOrder:
    first_lines: dict[tuple[int, int, int], int] = {}
    for line, text in cells.items():
        if (match := _NUMERIC_DATE.search(text)) and len(match[1]) < 4:
            first, second = int(match[1]), int(match[3])
            if first > 12 or second > 12:
                return "dmy" if first > 12 else "mdy"
            first_lines.setdefault((first, second, int(match[4])), line)
    ambiguous = [line for (first, second, _), line in first_lines.items() if first != second]
    if not ambiguous:
        return "dmy"
    # Several samples a day are on consecutive days, not on the same day of consecutive months.
    if len(set(cells.values())) > 2 * len(first_lines) > 2:
        firsts, seconds = ({fields[index] for fields in first_lines} for index in (0, 1))
        if len(firsts) == 1 or len(seconds) == 1:
            return "dmy" if len(seconds) == 1 else "mdy"
    text = cells[ambiguous[0]]
    if (match := _NUMERIC_DATE.search(text)) and match[2] == ".":
        return "dmy"
    raise PulseError(
        f"line {ambiguous[0]}: {text!r} may start with the day or the month;"
        " pass --date-order dmy or --date-order mdy"
    )


def _parse_time(text: str, order: DateOrder) -> datetime:
    if _NUMERIC_TIME.fullmatch(text):
        if _COMPACT_DATE.fullmatch(text):
            return datetime.fromisoformat(f"{text[:8]}T{text[8:] or '00'}")
        return _parse_numeric_time(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if not (match := _CLOCK.search(text)):
        return datetime.combine(_parse_date(text, order), time())
    day = _parse_date(f"{text[: match.start()]} {text[match.end() :]}".strip(" ,"), order)
    clock = match["clock"].replace(".", ":")
    parsed = datetime.combine(day, parse_time_of_day(clock + (match["meridiem"] or "")))
    parsed += timedelta(days=clock.startswith("24"), seconds=float(f"0.{(match['fraction'] or '.')[1:]}"))
    zone = match["offset"] or match["zone"]
    return parsed.replace(tzinfo=_parse_zone(zone)) if zone else parsed


def _parse_numeric_time(text: str) -> datetime:
    if not is_numeric_time(text):
        raise ValueError(text)
    number = float(text.replace(",", "."))
    if number < _SPREADSHEET_DAYS.stop:
        return (_SPREADSHEET_EPOCH + timedelta(seconds=round(number * DAY.total_seconds()))).replace(
            tzinfo=None
        )
    divisor = next(divisor for divisor in _UNIX_TIME_DIVISORS if number / divisor < _MAX_UNIX_TIME_S)
    return datetime.fromtimestamp(number / divisor, UTC)


@lru_cache(maxsize=1024)
def _parse_date(text: str, order: DateOrder) -> date:
    if not (match := _NUMERIC_DATE.search(text)):
        return _run_dateparser(text).date()
    if re.search(r"\d", text[: match.start()] + text[match.end() :]):
        raise ValueError(text)
    first, second, third = map(int, match.group(1, 3, 4))
    if len(match[1]) == 4:
        return date(first, second, third)
    year = third + 2000 if third < 100 else third
    return date(year, second, first) if order == "dmy" else date(year, first, second)


@lru_cache(maxsize=64)
def _parse_zone(text: str) -> tzinfo | None:
    with suppress(ValueError):
        return time.fromisoformat("00:00" + text.replace("UTC", "Z").replace("GMT", "Z")).tzinfo
    return _run_dateparser(f"2000-01-01 00:00 {text}").tzinfo


def _run_dateparser(text: str) -> datetime:
    settings: Any = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
    if parsed := dateparser.parse(text, settings=settings):
        return parsed
    raise ValueError(text)

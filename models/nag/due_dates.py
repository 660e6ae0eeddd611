"""Parses natural-language due dates. An ambiguous date is rejected, never guessed."""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo

lazy import dateparser  # slow to import, and most dates do not need it

from ..common.base import PulseError
from ..common.text import truncate_text
from ..common.times import DAY, MAX_DURATION, get_utc_now, parse_duration, parse_time_of_day, parse_weekday
from .commitments import DueDate

MAX_DATE_LENGTH, MAX_DATE_WORDS = 100, 6
EXAMPLES = "friday, tomorrow 3pm, in 2 days, 15 jan or 2027-01-15"

_NAMED_TIMES = {"morning": time(9), "afternoon": time(15), "evening": time(19), "night": time(20)}
_TIME = (
    r"(?:at |@ ?|in the |this )?(?P<time>\d{1,2}(?:[:.]\d\d)? ?[ap]\.?m\.?|\d{1,2}:\d\d(?::\d\d)?"
    rf"|noon|midnight|{'|'.join(_NAMED_TIMES)})"
)
_TIME_LAST, _TIME_FIRST = re.compile(rf"(?:(?P<day>.+?) )??{_TIME}"), re.compile(rf"{_TIME} (?P<day>.+)")
_BARE_HOUR = re.compile(r"(?:(?P<day>.+) )?at (?P<hour>[1-9]|1[0-2])")
_PREFIX = re.compile(r"^(?:(?:due|by|on|until|till|for|the) )+")
_DAYS_AHEAD = {
    "yesterday": -1,
    "today": 0,
    "eod": 0,
    "end of day": 0,
    "tomorrow": 1,
    "tmrw": 1,
    "day after tomorrow": 2,
    "next week": 7,
}
_NUMERIC = re.compile(r"(\d{1,2})([/.-])(\d{1,2})(?:\2(\d{4}|\d\d)|\.)?")
_YEAR_FIRST = re.compile(r"(\d{4})([/.-])(\d{1,2})\2(\d{1,2})")
_CALENDAR_OFFSET = re.compile(r"in (?:an?|\d{1,3}) (?:month|year)s?|next (?:month|year)")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_OF_MONTH = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_NAMED_MONTH_DATE = re.compile(
    rf"(?:(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*) (?:the )?)?(?P<date>"
    rf"(?:{_DAY_OF_MONTH}(?: of)?[ -]?{_MONTH}|{_MONTH}[ -]?{_DAY_OF_MONTH})(?:[ -]\d{{4}})?)"
)
_DUE_SEPARATOR = re.compile(r" (?:(?:--|—|–)due[ =]|due:? |by )", re.I)  # noqa: RUF001


class InvalidDateError(PulseError):
    """The text matches no date format."""


def parse_due(raw_text: str, now: datetime, zone: tzinfo) -> DueDate:
    """Parse `raw_text`, or raise `PulseError`. A past date is accepted, and makes the commitment overdue."""
    text = _PREFIX.sub("", " ".join(raw_text.lower().replace(",", " ").split())).replace(" of the ", " of ")
    due = None
    with suppress(ValueError, OverflowError):
        due = _parse_normalized(text, now, zone) if 0 < len(text) <= MAX_DATE_LENGTH else None
    if not due:
        excerpt = truncate_text(raw_text, MAX_DATE_LENGTH)
        raise InvalidDateError(f"{excerpt!r} is not a date; write it like {EXAMPLES}")
    if abs(due.due_at - now) > MAX_DURATION:
        raise PulseError(f"{raw_text!r} is more than ten years away")
    return due


def is_due_date(text: str) -> bool:
    """Return whether `text` has the format of a due date, even an ambiguous one."""
    try:
        parse_due(text, get_utc_now(), UTC)
    except PulseError as error:
        return not isinstance(error, InvalidDateError)
    return True


def split_due(raw_text: str, now: datetime, zone: tzinfo) -> tuple[str, DueDate]:
    """Split text such as `send the contract by friday` into the commitment's text and its due date."""
    separators = list(_DUE_SEPARATOR.finditer(raw_text))[-1:]
    words = raw_text.split()
    indexes = range(max(len(words) - MAX_DATE_WORDS, 1), len(words))
    candidates = [(raw_text[: match.start()], raw_text[match.end() :]) for match in separators]
    if not any(match[0].strip().lower() != "by" for match in separators):  # "stop by the bank tomorrow"
        candidates += [(" ".join(words[:index]), " ".join(words[index:])) for index in indexes]
    for text, suffix in candidates:
        with suppress(InvalidDateError):
            return _strip_quotes(text), parse_due(_strip_quotes(suffix), now, zone)
    raise PulseError(f'end with the due date, as in "nag add send the contract by friday": {EXAMPLES}')


def _strip_quotes(text: str) -> str:
    text = text.strip(" ,")
    return text[1:-1] if re.fullmatch(r"[\"“][^\"“”]*[\"”]|'[^']*'", text) else text


def _parse_normalized(text: str, now: datetime, zone: tzinfo) -> DueDate | None:
    today = now.astimezone(zone).date()
    if text == "now":
        return DueDate(due_at=now)
    if re.match(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d", text):
        with suppress(ValueError):
            exact = datetime.fromisoformat(text.upper())
            return DueDate(due_at=(exact if exact.tzinfo else exact.replace(tzinfo=zone)).astimezone(UTC))
    if (duration := _try_parse_duration(text)) and (duration % DAY or "h" in text):
        return DueDate(due_at=now + duration)
    text = "today night" if text == "tonight" else text.replace("tonight", "today")
    hour_match = _BARE_HOUR.fullmatch(text)
    if hour_match and (not hour_match["day"] or _parse_day(hour_match["day"], today)):
        hour = hour_match["hour"]
        raise PulseError(f"{text!r} is ambiguous: write the time as {hour}am or {hour}pm")
    if not (time_match := _TIME_LAST.fullmatch(text) or _TIME_FIRST.fullmatch(text)):
        day = _parse_day(text, today)
        return DueDate.from_day(day, zone) if day else None
    day_text = _PREFIX.sub("", time_match["day"] or "")
    if not (day := _parse_day(day_text, today) if day_text else today):
        return None
    if time_match["time"] in ("midnight", "24:00"):
        return DueDate.from_day(day, zone)
    at = _NAMED_TIMES.get(time_match["time"]) or parse_time_of_day(time_match["time"])
    if datetime.combine(day, at, zone) < now and (not day_text or _try_parse_weekday(day_text) is not None):
        day += 7 * DAY if day_text else DAY
    return DueDate(due_at=datetime.combine(day, at, zone).astimezone(UTC))


def _parse_day(text: str, today: date) -> date | None:
    if text in _DAYS_AHEAD:
        return today + _DAYS_AHEAD[text] * DAY
    if (duration := _try_parse_duration(text)) and not duration % DAY:
        return today + duration
    if text in ("eow", "end of week"):
        text = "friday"
    if (weekday := _try_parse_weekday(text.removeprefix("this "))) is not None:
        return today + (weekday - today.weekday()) % 7 * DAY
    if (weekday := _try_parse_weekday(re.sub(r"^next (?:week )?| next week$", "", text))) is not None:
        return today + (7 + weekday - today.weekday()) * DAY
    if text in ("eom", "end of month"):
        return today.replace(day=monthrange(today.year, today.month)[1])
    if match := _YEAR_FIRST.fullmatch(text):
        return date(*map(int, match.group(1, 3, 4)))
    if match := _NUMERIC.fullmatch(text):
        return _parse_numeric_date(match, today)
    if match := re.fullmatch(r"(\d\d?)(?:st|nd|rd|th)", text):
        next_days = (today + offset * DAY for offset in range(62))
        return next((day for day in next_days if day.day == int(match[1])), None)
    if _CALENDAR_OFFSET.fullmatch(text):
        return _run_dateparser(text, today)
    if match := _NAMED_MONTH_DATE.fullmatch(text):
        # Start from yesterday, or today's date would resolve to next year.
        day = _run_dateparser(match["date"], today - DAY)
        if day and match["weekday"] and parse_weekday(match["weekday"]) != day.weekday():
            raise PulseError(f"{text!r} is ambiguous: {day.day} {day:%B %Y} is a {day:%A}")
        return day
    return None


def _parse_numeric_date(match: re.Match[str], today: date) -> date | None:
    first, second = int(match[1]), int(match[3])
    years = [int(match[4]) + 2000 * (len(match[4]) == 2)] if match[4] else None
    candidates: list[date] = []
    for month, day in dict.fromkeys([(second, first), (first, second)]):
        for year in years or range(today.year, today.year + 5):
            with suppress(ValueError):
                if (candidate := date(year, month, day)) >= today or years:
                    candidates.append(candidate)
                    break
    if len(candidates) > 1:
        options = " or ".join(f"{option.day} {option:%B %Y}" for option in candidates)
        raise PulseError(f"{match[0]!r} is ambiguous: it could be {options}; write the month's name")
    return candidates[0] if candidates else None


def _try_parse_duration(text: str) -> timedelta | None:
    with suppress(ValueError):
        return parse_duration(re.sub(r"^(?:an?|one) ", "1 ", text.removeprefix("in ")))
    return None


def _try_parse_weekday(text: str) -> int | None:
    with suppress(ValueError):
        return parse_weekday(text)
    return None


def _run_dateparser(text: str, base: date) -> date | None:
    start = datetime.combine(base, time(23, 59))
    settings = {"RELATIVE_BASE": start, "PREFER_DATES_FROM": "future"}
    parsed = dateparser.parse(text, languages=["en"], settings=settings)  # pyright: ignore[reportArgumentType]
    return parsed.date() if parsed else None

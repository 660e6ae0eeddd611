"""Parses iCalendar data and expands its recurring events over a date range."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, tzinfo
from functools import cache
from math import prod
from typing import Any, cast
from zoneinfo import ZoneInfo, available_timezones

import recurring_ical_events
from icalendar import Calendar, Component

from ...models.briefing.items import BriefingItem, compute_id
from ...models.common.masking import mask_prefix
from ...models.common.text import format_exception, truncate_text
from ...models.common.times import DAY, HOUR, MINUTE, SECOND, to_aware_datetime
from .base import CollectorContext
from .errors import CollectorError, TransientError

MAX_OCCURRENCES = 200_000
"""The limit for one rule up to today, since occurrences must be enumerated from the first."""

_PERIODS = {"SECONDLY": SECOND, "MINUTELY": MINUTE, "HOURLY": HOUR}
_COMPONENT_BOUNDARY = re.compile(
    rb"\n(?=BEGIN:V(?:EVENT|TODO|JOURNAL|TIMEZONE|CALENDAR)$|END:VCALENDAR)|(?<=\nEND:VEVENT)\n",
    re.IGNORECASE | re.MULTILINE,
)
_UID = re.compile(rb"\nUID[^:\n]*:(.+)", re.IGNORECASE)
_DATES = re.compile(rb"\nDT(?:START|END)\b.*:(\d{8})(?:T\d{6}Z?)?(?=\n)")
_RECURRENCE = re.compile(rb"\n(?:RRULE|RDATE|RECURRENCE-ID)", re.IGNORECASE)
_SUMMARY = re.compile(rb"\nSUMMARY[^:\n]*:(.+)", re.IGNORECASE)
_ZONE_DEFINITION = re.compile(rb"(\nTZID(?:;[^:\n]*)?:)(.+)", re.IGNORECASE)
_ZONE_REFERENCE = re.compile(rb'(;TZID=)("[^"\n]*"|[^:;\n]*)', re.IGNORECASE)
_SCHEDULE_PROPERTY = re.compile(r"\b(?:DTSTART|DTEND|DURATION|RRULE|RDATE|EXDATE|RECURRENCE-ID)\b")

Event = Any
"""A VEVENT. A property's actual type depends on the feed, regardless of its declared type."""


def parse_events(
    data: bytes, context: CollectorContext, days: int, user_addresses: Sequence[str]
) -> Iterator[BriefingItem | str]:
    start, end = context.get_midnight(), context.get_midnight(days)
    own_addresses = {address.strip().lower() for address in user_addresses}
    items: list[BriefingItem] = []
    for calendar, texts in _group_by_uid(data):
        context.seconds_left()
        if all(_is_out_of_range(text, start, end) for text in texts):
            continue
        try:
            for series in _group_series([_parse_event(text) for text in texts]):
                expanded = _expand_series(calendar, series, start, end)
                included = [
                    _build_item(row, context) for row in expanded if _should_include(row, own_addresses)
                ]
                in_range = [item for item in included if item.is_in_range(start, end)]
                # With the correct zone, an event of an adjacent day may be in range.
                if included and (zone := _find_unknown_zone(series)):
                    yield f"{_get_title(texts[0])} has the unknown time zone {zone}; its time may be wrong."
                if in_range and any("EXRULE" in event for event in series):
                    yield f"{_get_title(texts[0])} has an unsupported EXRULE; it may not take place."
                items += in_range
        except Exception as error:  # the libraries raise many exception types for a malformed event
            reason = error if isinstance(error, ValueError) else format_exception(error)
            yield f"{_get_title(texts[0])} was skipped: {reason}"
    yield from sorted(items, key=lambda item: (item.start, not item.all_day, item.title))


def _group_by_uid(data: bytes) -> Iterator[tuple[Calendar, list[bytes]]]:
    """Yield the raw events of each UID, with their calendar's properties.

    Parsing a calendar whole would fail on one invalid line, and use many times its size in memory.
    """
    calendar_parts: list[bytes] = []
    by_uid = defaultdict[bytes, list[bytes]](list)
    for component in _COMPONENT_BOUNDARY.split(_unwrap_lines(data)):
        prefix = component[:20].upper()
        if prefix.startswith(b"BEGIN:VEVENT"):
            by_uid[uid[1] if (uid := _UID.search(component)) else component].append(component)
        elif not prefix.startswith((b"BEGIN:VTODO", b"BEGIN:VJOURNAL")):
            calendar_parts.append(component)
        if prefix.startswith(b"END:VCALENDAR"):
            calendar_parts[-1] = b"END:VCALENDAR"  # some servers add a comment after it
            zone_ids = _compute_zone_ids(calendar_parts)
            try:
                # This also registers the time zones.
                calendar = Calendar.from_ical(_rename_zones(b"\n".join(calendar_parts), zone_ids))
            except ValueError as error:
                raise CollectorError(f"failed to parse the calendar: {error}") from None
            for texts in by_uid.values():
                yield calendar, [_rename_zones(text, zone_ids) for text in texts]
            calendar_parts.clear()
            by_uid.clear()


def _compute_zone_ids(components: list[bytes]) -> dict[bytes, bytes]:
    """Map each custom TZID to a hash of its definition: icalendar caches zones by TZID, per process."""
    return {
        name: f"zone-{compute_id(component)}".encode()
        for component in components
        if (match := _ZONE_DEFINITION.search(component))
        and (name := _normalize_zone_name(match[2])) not in _get_iana_zone_names()
    }


def _rename_zones(text: bytes, zone_ids: dict[bytes, bytes]) -> bytes:
    def replace_name(match: re.Match[bytes]) -> bytes:
        return match[1] + zone_ids.get(_normalize_zone_name(match[2]), match[2])

    return _ZONE_REFERENCE.sub(replace_name, _ZONE_DEFINITION.sub(replace_name, text)) if zone_ids else text


def _normalize_zone_name(raw_name: bytes) -> bytes:
    """A TZID is escaped in its definition, and quoted in a reference."""
    return raw_name.replace(b"\\", b"").strip(b'"/')


@cache
def _get_iana_zone_names() -> frozenset[bytes]:
    return frozenset(name.encode() for name in available_timezones())


def _unwrap_lines(data: bytes) -> bytes:
    """Unfold lines as bytes, since a fold can split a character. Concatenated files can each have a BOM."""
    lines = re.sub(rb"(?:\r\n?|\n)[ \t]", b"", data.replace(BOM_UTF8, b"").strip()).splitlines()
    data = b"\n".join(filter(None, map(bytes.rstrip, lines)))
    if not data[:15].upper().startswith(b"BEGIN:VCALENDAR"):
        raise CollectorError("invalid calendar: it does not start with BEGIN:VCALENDAR")
    upper = data.upper()
    if upper.rfind(b"\nEND:VCALENDAR") <= upper.rfind(b"\nBEGIN:V"):
        raise TransientError("the calendar is truncated: it does not end with END:VCALENDAR")
    return data


def _is_out_of_range(text: bytes, start: datetime, end: datetime) -> bool:
    """Check without parsing, since most of a feed is non-recurring events of past years."""
    days: list[bytes] = _DATES.findall(text)
    if len(days) != 2 or _RECURRENCE.search(text):
        return False
    return max(days).decode() < f"{start - 2 * DAY:%Y%m%d}" or min(days).decode() > f"{end + 2 * DAY:%Y%m%d}"


def _get_title(text: bytes) -> str:
    match = _SUMMARY.search(text)
    return truncate_text(mask_prefix(match[1].decode(errors="replace"), 80), 80) if match else "An event"


def _parse_event(text: bytes) -> Event:
    """Raise `ValueError` for common mistakes, with a clearer message than the library's."""
    if not text.upper().endswith(b"END:VEVENT"):
        raise ValueError("it does not end with END:VEVENT")
    event: Event = Component.from_ical(text)
    for key, message in event.errors:
        if key in ("DTSTART", "DTEND"):
            raise ValueError(f"{key} must have the format 20270131T090000, or 20270131 for a date")
        # The library ignores a line that it cannot parse, and with it a recurrence or an exclusion.
        if key != "RRULE" and (match := _SCHEDULE_PROPERTY.search(key or message)):
            raise ValueError(f"invalid {match[0]}")
    if "DTSTART" not in event:
        raise ValueError("DTSTART is missing")
    return event


def _group_series(events: list[Event]) -> list[list[Event]]:
    """Return each master event, followed by the overrides of its occurrences."""
    overrides = [event for event in events if "RECURRENCE-ID" in event]
    masters = [event for event in events if "RECURRENCE-ID" not in event]
    max_revision = max(map(_get_revision, masters), default=0)
    # Some feeds give all their events one UID. Only a higher revision replaces another.
    series = [[master, *overrides] for master in masters if _get_revision(master) == max_revision]
    return series or [overrides]


def _get_revision(event: Event) -> int:
    return number if isinstance(number := event.get("SEQUENCE"), int) else 0


def _expand_series(calendar: Calendar, series: list[Event], start: datetime, end: datetime) -> list[Event]:
    series_calendar: Any = calendar.copy()  # copies properties such as the time zone, but no events
    for event in series:
        for rule in _get_values(event, "RRULE"):
            _validate_rule(rule, to_aware_datetime(event["DTSTART"].dt, UTC), end)
            _normalize_until(rule, event["DTSTART"].dt, _get_text(calendar, "X-WR-TIMEZONE"))
        series_calendar.add_component(event)
    # Add a day at each end, since the feed's time zone can differ from the user's.
    return cast(Any, recurring_ical_events).of(series_calendar).between(start - DAY, end + DAY)


def _validate_rule(rule: Any, start: datetime, range_end: datetime) -> None:
    if not isinstance(rule, dict):
        raise ValueError(f"invalid RRULE {rule}")
    parts = cast(dict[str, list[Any]], rule)
    if (interval := parts.get("INTERVAL", [1])[0]) < 1:
        raise ValueError(f"invalid RRULE interval {interval}")
    limits = (to_aware_datetime(until, UTC) for until in parts.get("UNTIL", []) if until.year < 9999)
    end = min([range_end + DAY, *limits])
    periods = (end - start) / _PERIODS.get(parts.get("FREQ", [""])[0], DAY) / interval
    occurrences = periods * prod(len(parts.get(key, [0])) for key in ("BYHOUR", "BYMINUTE", "BYSECOND"))
    if min([occurrences, *(count for count in parts.get("COUNT", []) if count > 0)]) > MAX_OCCURRENCES:
        raise ValueError(f"it repeats more than {MAX_OCCURRENCES:,} times")


def _normalize_until(rule: dict[str, list[date]], start: date, calendar_zone: str) -> None:
    """Make a date or a local time in UNTIL inclusive. The library reads it as UTC, and a date as 00:00."""
    if not isinstance(start, datetime) or not (until := next(iter(rule.get("UNTIL", [])), None)):
        return
    if not isinstance(until, datetime):
        until = datetime.combine(until, time(23, 59, 59))
    if until.tzinfo is None and until.year < 9999:
        zone: tzinfo | None = start.tzinfo or (ZoneInfo(calendar_zone) if calendar_zone else None)
        rule["UNTIL"] = [until.replace(tzinfo=zone).astimezone(UTC) if zone else until]


def _should_include(event: Event, own_addresses: set[str]) -> bool:
    return _get_text(event, "STATUS").upper() != "CANCELLED" and not any(
        _parse_address(attendee).lower() in own_addresses
        and attendee.params.get("PARTSTAT", "").upper() == "DECLINED"
        for attendee in _get_values(event, "ATTENDEE")
    )


def _build_item(event: Event, context: CollectorContext) -> BriefingItem:
    raw_start: date = event["DTSTART"].dt
    start, end = (to_aware_datetime(event[key].dt, context.zone) for key in ("DTSTART", "DTEND"))
    all_day = not isinstance(raw_start, datetime)
    if not all_day and _get_text(event, "X-MICROSOFT-CDO-ALLDAYEVENT").upper() == "TRUE":
        all_day = True  # Outlook writes these as midnight to midnight in the organizer's zone
        start, end = (to_aware_datetime(event[key].dt.date(), context.zone) for key in ("DTSTART", "DTEND"))
    title = _get_text(event, "SUMMARY") or "(no title)"
    recurrence_id = to_aware_datetime(event["RECURRENCE-ID"].dt, UTC)  # unchanged if the occurrence is moved
    organizer = next(iter(_get_values(event, "ORGANIZER")), None)
    return BriefingItem(
        id=compute_id(_get_text(event, "UID"), title, recurrence_id),
        kind="event",
        title=title,
        detail=_get_text(event, "DESCRIPTION"),
        who=str(organizer.params.get("CN") or _parse_address(organizer)) if organizer else "",
        where=_get_text(event, "LOCATION"),
        url=_get_text(event, "URL"),
        start=start,
        end=max(end, start + DAY) if all_day else end,
        all_day=all_day,
        busy=_get_text(event, "TRANSP").upper() != "TRANSPARENT",
    )


def _find_unknown_zone(series: list[Event]) -> str | None:
    for start in (event["DTSTART"] for event in series):
        if isinstance(start.dt, datetime) and not start.dt.tzinfo and "TZID" in start.params:
            return start.params["TZID"]
    return None


def _get_values(event: Event, key: str) -> list[Any]:
    value = event.get(key, [])
    return cast(list[Any], value) if isinstance(value, list) else [value]


def _get_text(event: Event, key: str) -> str:
    return next((str(value).strip() for value in _get_values(event, key)), "")


def _parse_address(person: object) -> str:
    return str(person).rpartition(":")[2].strip()

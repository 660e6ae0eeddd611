"""Paging through the event log."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from functools import partial

from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.common.times import parse_time_or_age
from ...models.events import EVENT_CATEGORIES, Event
from ...store import events
from ..runtime.context import Runtime

PAGE_SIZE = 1000
_POLL_INTERVAL_S = 0.5


def iter_event_pages(
    runtime: Runtime,
    *,
    types: Sequence[str] = (),
    about: str | None = None,
    since: str | None = None,
    last: int | None = None,
    follow: bool = False,
) -> Iterator[list[Event]]:
    """Yield non-empty pages of matching events, oldest first. With `follow`, poll for new ones forever."""
    start = _parse_since(since, runtime.config.timezone) if since else None
    types, after_id = _resolve_types(runtime, types), 0
    while True:
        with runtime.store.read_transaction() as db:
            newest_id = events.get_last_id(db)
            page = events.find_events(
                db, types=types, about=about, since=start, after_id=after_id, first=PAGE_SIZE, last=last
            )
        if page:
            yield page
        if last is None and len(page) == PAGE_SIZE:
            after_id = page[-1].id
        elif follow:
            after_id, last = newest_id, None
            time.sleep(_POLL_INTERVAL_S)
        else:
            return


def list_events(
    runtime: Runtime,
    limit: int,
    *,
    types: Sequence[str] = (),
    about: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    before_id: int | None = None,
) -> list[Event]:
    """Return the latest `limit` matching events, newest first."""
    if since and until and since >= until:
        raise PulseError("`since` must be before `until`")
    types = _resolve_types(runtime, types)
    with runtime.store.read_transaction() as db:
        if until:
            end_id = events.get_last_id_until(db, until) + 1
            before_id = min(before_id or end_id, end_id)
        find_page = partial(
            events.find_events, db, types=types, about=about, until=until, before_id=before_id, last=limit
        )
        # A query with `since` scans the whole period, which is needed only if the page reaches its start.
        page = find_page()
        if since and len(page) == limit and any(event.time < since for event in page):
            page = find_page(since=since)
    return [event for event in reversed(page) if not since or event.time >= since]


def get_latest_event(runtime: Runtime, types: Sequence[str]) -> Event | None:
    with runtime.store.read_transaction() as db:
        return next(iter(events.find_events(db, types=types, last=1)), None)


def _resolve_types(runtime: Runtime, patterns: Sequence[str]) -> list[str]:
    """Return `patterns` without `.*`. Raise `PulseError` for one in no known category."""
    types = [pattern.removesuffix("*").removesuffix(".") for pattern in patterns]
    if unknown_types := [name for name in types if name.partition(".")[0] not in EVENT_CATEGORIES]:
        with runtime.store.read_transaction() as db:
            stored_types = events.list_types(db)
        categories = EVENT_CATEGORIES | {name.partition(".")[0] for name in stored_types}
        for name in unknown_types:
            if name.partition(".")[0] not in categories:
                raise PulseError(format_unknown_name("event type", name, [*categories, *stored_types]))
    return types


def _parse_since(text: str, zone: tzinfo) -> datetime:
    try:
        return parse_time_or_age(text, zone)
    except ValueError:
        message = f"--since takes a duration like 2h or a date like 2027-01-31 08:00, not {text!r}"
        raise PulseError(message) from None

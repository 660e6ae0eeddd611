"""Searches the notifications that the outbox has stored."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from ...models.chat.inbox import Destination
from ...models.notifications.notification import Notification, Purpose
from ..database.connection import Db
from ..database.schema import load_all, load_one
from .outbox import notifications

MAX_SCANNED_ROWS, PAGE_SIZE = 2000, 100

_row = notifications.c
_NEWEST_FIRST = notifications.select().order_by(_row.id.desc())
_SEARCHABLE_ROWS = (
    sa.select(*_row["id", "channel", "address", "created_at", "sent_at", "message"])
    .where(_row.purpose.not_in([Purpose.REPLY, Purpose.UPDATE]))
    .order_by(_row.id.desc())
)


def iter_notifications(
    db: Db,
    *,
    since: datetime | None,
    before_id: int | None,
    text: str,
    is_selected: Callable[[Destination], bool],
) -> Iterator[Notification]:
    """Yield the notifications that contain `text`, newest first, without replies and edits of a post.

    At most `MAX_SCANNED_ROWS` are searched. Only likely matches are loaded, since that masks each text.
    """
    query = _SEARCHABLE_ROWS.limit(PAGE_SIZE)
    text = text.casefold()
    for _ in range(MAX_SCANNED_ROWS // PAGE_SIZE):
        page = db.execute(query.where(_row.id < before_id) if before_id else query).all()
        # `created_at` has no index, so a condition on it would scan the table to fill the last page.
        recent = [row for row in page if since is None or (row.sent_at or row.created_at) >= since]
        ids = [
            row.id
            for row in recent
            if is_selected(Destination(channel=row.channel, address=row.address))
            and _contains_words(row.message, text)
        ]
        candidates = load_all(db, Notification, _NEWEST_FIRST.where(_row.id.in_(ids))) if ids else ()
        yield from (entry for entry in candidates if text in entry.message.to_plain_text().casefold())
        if not recent or len(page) < PAGE_SIZE:
            return
        before_id = page[-1].id


def find_scan_limit_id(db: Db, *, since: datetime | None, before_id: int | None) -> int | None:
    """Return the `before_id` that continues `iter_notifications`, or None if that searches every row."""
    query = _SEARCHABLE_ROWS.with_only_columns(*_row["id", "created_at", "sent_at"])
    query = query.where(_row.id < before_id) if before_id else query
    page = db.execute(query.offset(MAX_SCANNED_ROWS).limit(PAGE_SIZE)).all()
    has_more = any(since is None or (row.sent_at or row.created_at) >= since for row in page)
    return page[0].id + 1 if has_more else None


def find_latest_report(db: Db, name: str, until: datetime) -> Notification | None:
    """Return the last report that the deployment `name` queued at or before `until`."""
    is_report = _row.key.startswith(f"briefing/{name}/", autoescape=True)
    return load_one(db, Notification, _NEWEST_FIRST.where(is_report, _row.created_at <= until).limit(1))


def _contains_words(message: dict[str, Any], text: str) -> bool:
    """Return whether each word of the casefolded `text` is in some field of a stored `Message`."""
    parts = (message, *message.get("sections", ()))
    fields = (value for part in parts for value in part.values() if isinstance(value, str))
    return all(map("\n".join(fields).casefold().__contains__, text.split()))

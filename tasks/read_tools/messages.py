"""The tools `list_notifications` and `list_commitments`."""

from functools import partial

from ...models.common.text import truncate_text
from ...models.common.times import get_utc_now
from ...models.notifications.audience import Audience
from ...models.notifications.notification import Notification
from ...store import Db
from ...store.notifications.history import find_scan_limit_id
from ..brain.query_tools import TIME_PARAMETER, parse_time
from ..operations.messages import get_heartbeat_reason, list_commitments, list_notifications
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .output import (
    ID_PARAMETER,
    NAME_PARAMETER,
    OFFSET_PARAMETER,
    Record,
    format_offset_page,
    format_page,
    format_record,
    shorten_field,
)

MAX_NOTIFICATIONS, MAX_SUBJECTS, MAX_MESSAGE_LENGTH = 20, 5, 2000


def build_message_tools(runtime: Runtime, audience: Audience | None) -> list[Tool]:
    filters = {
        "text": NAME_PARAMETER | {"description": "Only notifications that contain this text."},
        "since": TIME_PARAMETER,
        "before_id": ID_PARAMETER,
    }
    return [
        Tool(
            "list_notifications",
            "The alerts, reports and reminders that Pulse sent or queued, newest first."
            + (" Those of private conversations are omitted." if audience else ""),
            build_input_schema({}, filters),
            partial(_format_notifications, runtime, audience),
        ),
        Tool(
            "list_commitments",
            "The user's open commitments (to-do items), the earliest due date first, and which are overdue.",
            build_input_schema({}, {"offset": OFFSET_PARAMETER}),
            partial(_format_commitments, runtime, audience),
        ),
    ]


def serialize_notification(
    db: Db, notification: Notification, max_length: int = MAX_MESSAGE_LENGTH
) -> Record:
    return {
        "time": notification.sent_at or notification.created_at,
        "channel": notification.channel,
        "state": notification.state,
        "about": [shorten_field(name) for name in notification.checks[:MAX_SUBJECTS]],
        "incidents": notification.incident_ids[:MAX_SUBJECTS],
        "message": truncate_text(notification.message.to_plain_text(), max_length),
        "reason": shorten_field(get_heartbeat_reason(db, notification)),
        "error": shorten_field(notification.error),
    }


def _format_notifications(
    runtime: Runtime, audience: Audience | None, /, text: str = "", since: str = "", before_id: int = 0
) -> str:
    zone = runtime.config.timezone
    start_time, start_id = parse_time(since, zone), int(before_id) or None
    with runtime.store.read_transaction() as db:
        matches = list_notifications(
            db, audience, MAX_NOTIFICATIONS + 1, since=start_time, text=text, before_id=start_id
        )
        records = [serialize_notification(db, match) for match in matches[:MAX_NOTIFICATIONS]]
        has_more = len(matches) > MAX_NOTIFICATIONS
        limit_id = None if has_more else find_scan_limit_id(db, since=start_time, before_id=start_id)

    def get_next_page(line_count: int) -> str:
        return f"before_id={matches[line_count].id + 1 if line_count < len(matches) else limit_id}"

    lines = [format_record(record, zone) for record in records]
    if limit_id and not lines:
        text = f"Older notifications were not searched. For the next page, add {get_next_page(0)}."
        return format_record({"truncated": text}, zone)
    page = format_page(lines, get_next_page, has_more=has_more or bool(limit_id))
    return page or "No recent notification matches."


def _format_commitments(runtime: Runtime, audience: Audience | None, /, offset: int = 0) -> str:
    now, zone = get_utc_now(), runtime.config.timezone
    commitments, private_count = list_commitments(runtime, audience)
    header = {
        "open": len(commitments),
        "overdue": sum(commitment.due_at < now for commitment in commitments),
        "omitted_as_private": private_count or None,
    }
    records = (
        {
            "commitment": commitment.id,
            "text": commitment.text,
            "due": commitment.format_date(zone),
            "status": commitment.format_status(now, zone),
            "snoozed_until": commitment.snoozed_until,
        }
        for commitment in commitments
    )
    lines = [format_record(record, zone) for record in records]
    return format_offset_page(lines, offset, header=format_record(header, zone))

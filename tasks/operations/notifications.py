"""Queues a plain notification, with no incident and no LLM call."""

from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple
from uuid import uuid4

from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.common.times import MINUTE, format_timestamp
from ...models.notifications.notification import Notification, Purpose
from ...models.notifications.plain_message import (
    MAX_PENDING,
    RATE_LIMITS,
    PlainMessage,
    RateLimitError,
    enforce_rate_limits,
)
from ...store import Db, events
from ...store.notifications import outbox
from ..runtime.context import Runtime

SUBJECT = "notify"
"""The name for `pulse why`."""
_QUEUED_EVENT, _KEY_PREFIX = "notice.queued", "notify/"


class QueuedMessage(NamedTuple):
    id: int
    channel: str
    not_before: datetime
    is_duplicate: bool
    summary: str


def queue_plain_message(
    runtime: Runtime, fields: Mapping[str, str], *, now: datetime, by: str
) -> QueuedMessage:
    """Store the `PlainMessage` with `fields` in the outbox. Raise `RateLimitError` past a limit."""
    request, config = PlainMessage.parse_fields(fields), runtime.config
    channel, message = request.channel or config.main_channel, request.to_message()
    if channel not in config.routes:
        raise PulseError(format_unknown_name("channel", channel, config.routes))
    quiet_hours = None if message.severity is Status.CRITICAL else config.quiet_hours
    quiet_end = quiet_hours.get_end_time(now, config.timezone) if quiet_hours else None
    notification = Notification(
        key=_KEY_PREFIX + (sha256(request.key.encode()).hexdigest()[:32] if request.key else uuid4().hex),
        channel=channel,
        purpose=Purpose.BRIEFING,
        message=message,
        created_at=now,
        not_before=quiet_end or now,
        checks=(SUBJECT,),
    )
    deferral = (
        f" until quiet hours end ({format_timestamp(quiet_end, now, config.timezone)})" if quiet_end else ""
    )
    with runtime.store.write_transaction() as db:
        for original in outbox.list_by_key(db, notification.key):
            if original.channel == channel:
                summary = f"A message with this key was already queued for {channel}."
                return QueuedMessage(original.id, channel, original.not_before, True, summary)
        _enforce_limits(db, notification)
        notification_id = outbox.enqueue_notification(db, notification) or 0
        # The event omits the text, because events are shown in shared chats.
        text = f"A message from {by} was queued for {channel}{deferral}."
        events.add_event(db, _QUEUED_EVENT, (SUBJECT, channel), text, now, notice=notification_id, by=by)
    summary = f"Queued for {channel}{deferral}."
    return QueuedMessage(notification_id, channel, notification.not_before, False, summary)


def _enforce_limits(db: Db, notification: Notification) -> None:
    now, channel = notification.created_at, notification.channel
    recent = events.find_events(db, types=[_QUEUED_EVENT], about=SUBJECT, last=max(RATE_LIMITS.values()))
    enforce_rate_limits([event.time for event in recent], now)
    # A critical message has a reserve, so that those deferred by quiet hours cannot block it.
    limit = MAX_PENDING + (RATE_LIMITS[MINUTE] if notification.message.severity is Status.CRITICAL else 0)
    if (pending_count := outbox.count_pending(db, channel, _KEY_PREFIX)) >= limit:
        raise RateLimitError(f"{pending_count} messages are still queued for {channel}, the limit", MINUTE)

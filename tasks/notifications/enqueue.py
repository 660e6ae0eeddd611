"""Queues a report for delivery."""

from uuid import uuid4

from ...models.common.times import get_utc_now
from ...models.notifications.notification import Message, Notification, Purpose
from ...store import Db
from ...store.notifications import outbox
from ..runtime.context import Runtime


def enqueue_report(
    runtime: Runtime,
    db: Db,
    name: str,
    message: Message,
    channel: str | None,
    address: str = "",
    *,
    scheduled: bool,
) -> str:
    """Queue `message` and describe its destination. A `scheduled` report is deferred during quiet hours."""
    config, now = runtime.config, get_utc_now()
    quiet_hours = config.quiet_hours if scheduled else None
    quiet_end = quiet_hours.get_end_time(now, config.timezone) if quiet_hours else None
    notification = Notification(
        key=f"briefing/{name}/{uuid4().hex}",
        channel=channel or config.main_channel,
        address=address,
        purpose=Purpose.BRIEFING,
        message=message,
        created_at=now,
        not_before=quiet_end or now,
        checks=(name,),
    )
    outbox.enqueue_notification(db, notification)
    return notification.channel + (" after quiet hours" if quiet_end else "")

"""Notifications, commitments and the events that quote them, filtered for an `Audience`."""

from collections.abc import Iterable
from datetime import datetime
from itertools import islice

from ...models.chat.inbox import Destination
from ...models.deployment_names import HEARTBEAT
from ...models.events import Event
from ...models.nag.commitments import Commitment
from ...models.notifications.audience import Audience
from ...models.notifications.notification import Notification
from ...store import Db, nag
from ...store.events import find_events
from ...store.notifications import history, outbox
from ..nag.commitments import is_visible
from ..nag.reminders import get_reminder_destination
from ..runtime.context import Runtime

_QUOTING_EVENT_TYPES = ("heartbeat.done", "heartbeat.skip", "task.done")
_REDACTED_TEXT = "The message is omitted, because it was for another conversation."
_REDACTED_REASON = "The LLM found nothing to report. Its reason was for another conversation."


def list_notifications(
    db: Db,
    audience: Audience | None,
    limit: int,
    *,
    since: datetime | None = None,
    text: str = "",
    before_id: int | None = None,
) -> list[Notification]:
    """Return the latest `limit` notifications that contain `text`, newest first, without chat replies."""
    matches = history.iter_notifications(
        db,
        since=since,
        before_id=before_id,
        text=text,
        is_selected=audience.can_read_conversation if audience else lambda _: True,
    )
    return list(islice(filter(audience.can_read_notification if audience else None, matches), limit))


def get_heartbeat_reason(db: Db, notification: Notification) -> str:
    """Return the LLM's reason for a heartbeat notification, or "" for any other notification."""
    if HEARTBEAT not in notification.checks:
        return ""
    time = notification.created_at
    candidates = find_events(db, types=["heartbeat.done"], since=time, until=time, first=10)
    return next((event.data["reason"] for event in candidates if event.data["notice"] == notification.id), "")


def list_commitments(runtime: Runtime, audience: Audience | None) -> tuple[list[Commitment], int]:
    """Return the open commitments that `audience` may see, earliest first, and the count of the others."""
    with runtime.store.read_transaction() as db:
        commitments = nag.list_open(db)

    def is_readable(commitment: Commitment) -> bool:
        if audience is None:
            return True
        if commitment.address:
            return audience.conversation is not None and is_visible(commitment, audience.conversation)
        destination = get_reminder_destination(runtime.config, commitment)
        return audience.includes_private or audience.can_read_conversation(destination)

    readable = sorted(filter(is_readable, commitments), key=lambda commitment: commitment.due_at)
    return readable, len(commitments) - len(readable)


def redact_events(runtime: Runtime, events: Iterable[Event], audience: Audience | None) -> list[Event]:
    """Replace the text of each event that quotes a notification that `audience` may not see."""
    with runtime.store.read_transaction() as db:
        return [
            _redact_event(event) if audience and not _can_read_event(db, event, audience) else event
            for event in events
        ]


def _redact_event(event: Event) -> Event:
    text = _REDACTED_REASON if "model_reason" in event.data else _REDACTED_TEXT
    return event.model_copy(update={"text": text, "data": {}})


def _can_read_event(db: Db, event: Event, audience: Audience) -> bool:
    if event.type == "heartbeat.skip" and event.data.get("model_reason"):
        destination = event.data.get("destination")
        return destination is not None and audience.can_read_conversation(Destination(**destination))
    if event.type not in _QUOTING_EVENT_TYPES or "text" not in event.data:
        return True
    if event.type == "task.done":
        notification = history.find_latest_report(db, event.subjects[0], event.time)
    else:
        notification = outbox.get_notification(db, event.data.get("notice"))
    return notification is not None and audience.can_read_notification(notification)

"""Queues the reminders that are due."""

from collections import defaultdict
from datetime import datetime

from ...models.chat.inbox import Destination
from ...models.common.run_result import RunResult
from ...models.common.text import format_count
from ...models.common.times import format_timestamp
from ...models.config.settings import Config
from ...models.deployment_names import NAG
from ...models.nag.commitments import Commitment
from ...models.nag.reminders import DEFAULT_QUIET_HOURS, build_reminder, is_due, mark_reminded
from ...models.notifications.notification import Notification, Purpose
from ...store import Db, events, nag
from ...store.notifications import outbox
from ..runtime.context import Runtime
from .commitments import get_reminder_time, is_visible

_KEY_PREFIX = "reminder/"
_REDACTED_TEXT = "something from a direct message (see `pulse nag list`)"


def group_due_reminders(db: Db, config: Config, now: datetime) -> dict[Destination, list[Commitment]]:
    """Group due commitments by destination. Skip one with an undelivered reminder, to avoid a backlog."""
    groups: dict[Destination, list[Commitment]] = defaultdict(list)
    for entry in nag.list_open(db):
        if is_due(entry, now, config.quiet_hours or DEFAULT_QUIET_HOURS, config.timezone):
            groups[get_reminder_destination(config, entry)].append(entry)
    for notification in outbox.list_pending(db) if groups else ():
        if is_reminder(notification):
            groups.pop(Destination(channel=notification.channel, address=notification.address), None)
    return dict(groups)


def is_reminder(notification: Notification) -> bool:
    return notification.key.startswith(_KEY_PREFIX)


def send_reminders(runtime: Runtime, now: datetime) -> RunResult:
    """Queue the due reminders in one transaction, so that a concurrent run finds none due."""
    config = runtime.config
    with runtime.store.write_transaction() as db:
        groups = group_due_reminders(db, config, now).items()
        summaries = [_enqueue_reminder(db, config, destination, due, now) for destination, due in groups]
        if summaries:
            return RunResult("Sent", " ".join(summaries))
        return RunResult("Quiet", f"Nothing was sent. {describe_next_reminder(db, config, now)}")


def describe_next_reminder(db: Db, config: Config, now: datetime) -> str:
    times = [next_at for entry in nag.list_open(db) if (next_at := get_reminder_time(config, entry))]
    if not times:
        return "No commitment is open."
    quiet_end = (config.quiet_hours or DEFAULT_QUIET_HOURS).get_end_time(now, config.timezone)
    earliest = max(min(times), quiet_end or now)
    next_text = f"is at {format_timestamp(earliest, now, config.timezone)}"
    if earliest == now and not group_due_reminders(db, config, now):
        next_text = "is deferred until the last one is delivered"
    return f"{format_count(len(times), 'commitment')} open; the next reminder {next_text}."


def _enqueue_reminder(
    db: Db, config: Config, destination: Destination, due: list[Commitment], now: datetime
) -> str:
    notification = Notification(
        key=f"{_KEY_PREFIX}{due[0].token}/{due[0].reminders}",
        **destination.model_dump(),
        purpose=Purpose.BRIEFING,
        message=build_reminder([_redact_for(destination, entry) for entry in due], now, config.timezone),
        created_at=now,
        not_before=now,
        checks=(NAG,),
    )
    outbox.enqueue_notification(db, notification)
    for entry in due:
        nag.save_commitment(db, mark_reminded(entry, now))
    summary = f"Queued for {destination.channel}: a reminder of {format_count(len(due), 'commitment')}."
    events.add_event(db, "nag.reminded", NAG, summary, now, commitments=[entry.id for entry in due])
    return summary


def _redact_for(destination: Destination, commitment: Commitment) -> Commitment:
    """Redact a private commitment whose channel was removed, since others may read `destination`."""
    if is_visible(commitment, destination):
        return commitment
    return commitment.model_copy(update={"text": _REDACTED_TEXT})


def get_reminder_destination(config: Config, commitment: Commitment) -> Destination:
    if commitment.channel in config.routes:
        return Destination(channel=commitment.channel, address=commitment.address)
    return Destination(channel=config.nag.channel or config.briefing_channel)

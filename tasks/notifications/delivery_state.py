"""State transitions of a notification. Each function writes a change together with its event."""

from datetime import datetime

from ...blocks.channels.base import DeliveryError
from ...models.common.text import truncate_text
from ...models.common.times import format_duration
from ...models.config.settings import Config
from ...models.failover import is_user_facing, select_failover_channel
from ...models.notifications.channel_queue import REJECTED_ALERT_TTL, ChannelState
from ...models.notifications.notification import AMENDMENTS, Notification, NotificationState, Purpose
from ...store import Db, alerts, events
from ...store.notifications import outbox

_LOGGED_ATTEMPTS = {1, 10, 100, 1000, 10_000}


def record_sent(db: Db, config: Config, notification: Notification, now: datetime) -> None:
    outbox.save_progress(db, notification, state=NotificationState.SENT, sent_at=now, error="")
    _record_event(db, "sent", notification, f"was sent to {_format_destination(notification)}.", now)
    if notification.purpose is Purpose.ALERT and is_user_facing(config, notification.channel):
        _close_duplicates(db, notification, now)


def record_failure(notification: Notification, error: DeliveryError, db: Db, now: datetime) -> None:
    """Record a failed attempt. The notification stays queued; see `handle_undeliverable`."""
    state = outbox.get_channel_state(db, notification.channel, notification.address)
    outbox.save_channel_state(db, state.with_failure(now, str(error), error.permanent, error.retry_after))
    attempts = notification.attempts + 1
    outbox.save_progress(db, notification, attempts=attempts, error=str(error))
    outbox.reset_failover(db, notification.id)  # a copy may have been delivered during the attempt
    if not error.permanent and attempts in _LOGGED_ATTEMPTS:
        text = f"has not reached {_format_destination(notification)} and will be retried: {error}"
        _record_event(db, "retry", notification, text, now, attempts=attempts, error=str(error))


def record_dropped(notification: Notification, reason: str, db: Db, now: datetime) -> None:
    _close_unsent(db, notification, state=NotificationState.DROPPED)
    text = f"was not sent to {_format_destination(notification)}: {reason}."
    _record_event(db, "dropped", notification, text, now)


def enqueue_copy(db: Db, notification: Notification, channel: str, **changes: object) -> None:
    """Queue a copy of `notification` on `channel`, in its incident's thread there."""
    roots = outbox.get_thread_roots(db, list(notification.incident_ids))
    parent_id = min((root for (_, name), root in roots.items() if name == channel), default=None)
    changes |= {"channel": channel, "address": "", "thread": "", "parent_id": parent_id}
    changes |= {"attempts": 0, "post_ids": (), "error": ""}
    outbox.enqueue_notification(db, notification.model_copy(update=changes))


def merge_follow_ups(db: Db, channel: str, address: str, now: datetime) -> None:
    """Merge each follow-up into its alert if no part of that alert has been posted."""
    queue = outbox.load_queue(db, channel, address)
    for entry in [] if queue.is_busy(now) else queue.list_early_follow_ups():
        follow_up = outbox.get_notification(db, entry.id)
        parent = outbox.get_notification(db, entry.parent_id)
        if follow_up and parent and not parent.post_ids:
            outbox.save_progress(db, parent.with_follow_up(follow_up))
            outbox.save_progress(db, follow_up, state=NotificationState.DROPPED)
            _record_event(db, "folded", follow_up, f"was merged into the alert queued for {channel}.", now)


def handle_undeliverable(db: Db, config: Config, channel: str, address: str, now: datetime) -> None:
    """Fail over the alerts of a channel that is down, and report its undelivered briefings and replies."""
    queue = outbox.load_queue(db, channel, address)
    state = queue.state
    for entry in queue.list_undeliverable(now):
        if not (notification := outbox.get_notification(db, entry.id)):
            continue
        should_abandon, destination = queue.should_abandon(entry, now), _format_destination(notification)
        outbox.mark_failover_handled(db, notification.id, rejected=entry.rejected or state.permanent)
        if state.permanent and not entry.rejected:
            text = f"could not be sent to {destination}: {state.error}"
            _record_event(db, "failed", notification, text, now, error=state.error)
        if notification.purpose is Purpose.ALERT:
            _fail_over(db, config, notification, state, now)
        elif notification.purpose not in AMENDMENTS:
            outcome = "could not be delivered to" if should_abandon else "is still queued for"
            summary = f"{_format_subject(notification)} {outcome} {destination}: {state.error}"
            alerts.add_internal_alert(db, f"undelivered/{channel}/{notification.key}", summary, now)
        if should_abandon:
            _mark_failed(db, notification, state)
            if notification.purpose is Purpose.ALERT:
                text = f"expired after {format_duration(REJECTED_ALERT_TTL)}: {channel} still rejects it."
                _record_event(db, "expired", notification, text, now)


def _fail_over(db: Db, config: Config, alert: Notification, state: ChannelState, now: datetime) -> None:
    """Copy `alert` to another channel. It stays queued unless it is rejected and a copy was delivered."""
    duplicates = [_with_origin(db, duplicate) for duplicate in outbox.list_by_key(db, alert.key)]
    channels = {*config.routes, *(duplicate.channel for duplicate in duplicates)}
    down_channels = {name for name in channels if outbox.get_channel_state(db, name).is_down(now)}
    if target := select_failover_channel(config, duplicates, down_channels):
        reason = f"because {_format_destination(alert)} is failing: {state.error}"
        message = alert.message.with_footnote(f"Sent here {reason}")
        if target in config.routes and config.routes[target].is_peer:
            message = message.without_actions()
        enqueue_copy(db, alert, target, message=message, failover_from=alert.failover_from or alert.channel)
        _record_event(db, "fallback", alert, f"fails over to {target}, {reason}", now, to=target)
    sent_channels = (copy.channel for copy in duplicates if copy.state is NotificationState.SENT)
    if state.permanent and any(is_user_facing(config, channel) for channel in sent_channels):
        _mark_failed(db, alert, state)


def _with_origin(db: Db, notification: Notification) -> Notification:
    """Return `notification` with `failover_from` inherited from its thread's root, if it has none."""
    root = outbox.get_notification(db, notification.parent_id)
    origin = notification.failover_from or (root.failover_from if root else "")
    return notification.model_copy(update={"failover_from": origin})


def _close_duplicates(db: Db, delivered: Notification, now: datetime) -> None:
    """Close the failover copies and the rejected original of the alert `delivered`."""
    for other in outbox.list_by_key(db, delivered.key):
        if other.post_ids or not (entry := outbox.get_unclaimed(db, other.id, now)):
            continue
        state = outbox.get_channel_state(db, other.channel, other.address)
        if entry.rejected and state.permanent:
            _mark_failed(db, other, state)
        elif other.failover_from == delivered.channel or (other.failover_from and entry.failover_handled):
            record_dropped(other, f"it was delivered to {delivered.channel}", db, now)


def _mark_failed(db: Db, notification: Notification, state: ChannelState) -> None:
    _close_unsent(db, notification, state=NotificationState.FAILED, error=state.error)


def _close_unsent(db: Db, unsent: Notification, **changes: object) -> None:
    outbox.save_progress(db, unsent, **changes)
    if unsent.failover_from:
        outbox.delete_thread(db, unsent.id)  # or the channel would get a recovery without its alert


def _format_subject(notification: Notification) -> str:
    """Describe `notification`. The title of a briefing or reply is omitted, since it may be private."""
    title = f'"{truncate_text(notification.message.title, 100)}"'
    names = {
        Purpose.ALERT: title,
        Purpose.FOLLOW_UP: f"The diagnosis of {title}",
        Purpose.UPDATE: f"The update {title}",
    }
    # Heartbeats, reminders and scheduled tasks share the briefing's purpose.
    if source := next((name for name in notification.checks if name != Purpose.BRIEFING), None):
        names[Purpose.BRIEFING] = f"The {source} message"
    return names.get(notification.purpose, f"A {notification.purpose}")


def _format_destination(notification: Notification) -> str:
    channel, address = notification.channel, notification.address
    return f"the conversation {address} of {channel}" if address else channel


def _record_event(
    db: Db, name: str, notification: Notification, text: str, now: datetime, **data: object
) -> None:
    """Add the event `notice.{name}`, whose text is the notification's description followed by `text`."""
    data |= {"notice": notification.id, **notification.model_dump(include={"key", "channel", "purpose"})}
    subjects = (*notification.checks, notification.channel)
    events.add_event(db, f"notice.{name}", subjects, f"{_format_subject(notification)} {text}", now, **data)

"""The outbox: notifications, their threads and posts, and the state of each channel queue."""

from collections.abc import Collection
from datetime import datetime, timedelta

import sqlalchemy as sa

from ...models.notifications.channel_queue import ChannelQueue, ChannelState, QueueEntry
from ...models.notifications.notification import (
    AMENDMENTS,
    ChannelHealth,
    Message,
    MessageSection,
    Notification,
    NotificationState,
    Purpose,
)
from ..database import row_leases, schema
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_insert, load_all, load_one, metadata, to_row

TOPIC = "notifications"

notifications = sa.Table(
    "notifications",
    metadata,
    schema.build_id_column(),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("channel", sa.String, nullable=False),
    sa.Column("purpose", sa.String, nullable=False),
    sa.Column("message", sa.JSON, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("not_before", UtcDateTime, nullable=False),
    sa.Column("checks", sa.JSON, nullable=False),
    sa.Column("incident_ids", sa.JSON, nullable=False),
    sa.Column("wake_id", sa.BigInteger, index=True),
    sa.Column("parent_id", sa.BigInteger),
    sa.Column("failover_from", sa.String, nullable=False),
    sa.Column("address", sa.String, nullable=False),
    sa.Column("thread", sa.String, nullable=False),
    sa.Column("failover_handled", sa.Boolean, nullable=False, default=False),
    sa.Column("rejected", sa.Boolean, nullable=False, default=False),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("post_ids", sa.JSON, nullable=False),
    sa.Column("error", sa.Text, nullable=False),
    sa.Column("sent_at", UtcDateTime),
    *row_leases.build_lease_columns(),
    sa.UniqueConstraint("key", "channel"),
    sqlite_autoincrement=True,
)
threads = sa.Table(
    "threads",
    metadata,
    sa.Column("incident_id", sa.BigInteger, primary_key=True),
    sa.Column("channel", sa.String, primary_key=True),
    sa.Column("notification_id", sa.BigInteger, nullable=False),
)
posts = sa.Table(
    "posts",
    metadata,
    sa.Column("post_id", sa.String, primary_key=True),
    sa.Column("notification_id", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)
queue_states = sa.Table(
    "channel_queue_states",
    metadata,
    sa.Column("channel", sa.String, primary_key=True),
    sa.Column("address", sa.String, primary_key=True),
    sa.Column("last_sent", UtcDateTime),
    sa.Column("throttled_until", UtcDateTime),
    sa.Column("replies_throttled_until", UtcDateTime),
    sa.Column("error", sa.Text, nullable=False),
    sa.Column("permanent", sa.Boolean, nullable=False),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("failing_since", UtcDateTime),
    sa.Column("retry_at", UtcDateTime),
)

_row = notifications.c
# Partial indexes keep polling cheap regardless of table size. A bound parameter could not use them.
IS_PENDING = _row.state == sa.literal_column("'pending'")
_DEFAULT_ADDRESS = _row.address == ""
_CLAIMED = _row.claimed_by.is_not(None)
sa.Index("ix_notifications_pending", _row.channel, _row.id, sqlite_where=IS_PENDING)
sa.Index("ix_notifications_claimed", _row.claimed_by, sqlite_where=_CLAIMED)

_QUEUE_ENTRIES = sa.select(*(_row[name] for name in QueueEntry._fields)).where(IS_PENDING)


def enqueue_notification(db: Db, notification: Notification) -> int | None:
    """Insert `notification` and return its id, or None if its key was already used on its channel."""
    statement = build_insert(db, notifications).on_conflict_do_nothing(index_elements=["key", "channel"])
    notification_id = db.scalar(statement.returning(_row.id), to_row(notification))
    if notification_id is not None:
        _insert_posts(db, notification_id, notification.post_ids)
    is_outside_thread = notification.address or notification.purpose is Purpose.REPLY
    if notification_id is not None and notification.incident_ids and not is_outside_thread:
        root_id = notification.parent_id or notification_id
        thread_root = {"channel": notification.channel, "notification_id": root_id}
        rows = [{"incident_id": incident_id, **thread_root} for incident_id in notification.incident_ids]
        db.execute(build_insert(db, threads).on_conflict_do_nothing(), rows)
    publish_on_commit(db, TOPIC)
    return notification_id


def get_thread_roots(db: Db, incident_ids: list[int]) -> dict[tuple[int, str], int]:
    """Return the id of the notification that started each thread, by incident id and channel."""
    rows = db.execute(threads.select().where(threads.c.incident_id.in_(incident_ids)))
    return {(incident_id, channel): notification_id for incident_id, channel, notification_id in rows}


def delete_thread(db: Db, notification_id: int) -> None:
    """Delete the thread whose root is `notification_id`, because that will never be sent."""
    db.execute(threads.delete().where(threads.c.notification_id == notification_id))


def attach_diagnosis(db: Db, request_id: int, diagnosis: MessageSection | None, now: datetime) -> None:
    """Release the notifications that wait for `request_id`. Any in flight or sent get a follow-up."""
    is_active = _row.state.in_([NotificationState.PENDING, NotificationState.SENT])
    for notification in _list_notifications(db, _row.wake_id == request_id, is_active):
        is_unsent = notification.state is NotificationState.PENDING and not notification.post_ids
        message, is_unclaimed = notification.message, row_leases.is_unclaimed(notifications, now)
        statement = notifications.update().where(_row.id == notification.id, is_unclaimed)
        changes: dict[str, object] = {"not_before": notification.not_before if notification.attempts else now}
        if diagnosis:
            changes["message"] = message.with_section(diagnosis).model_dump()
        if not (is_unsent and db.execute(statement.values(changes)).rowcount) and diagnosis:
            follow_up = Notification(
                key=f"{notification.key}/diagnosis",
                channel=notification.channel,
                purpose=Purpose.FOLLOW_UP,
                message=Message(
                    title=message.title, severity=message.severity, sections=(diagnosis,), url=message.url
                ),
                created_at=now,
                not_before=now,
                checks=notification.checks,
                parent_id=notification.id,
                address=notification.address,
            )
            enqueue_notification(db, follow_up)
    publish_on_commit(db, TOPIC)


def get_notification(db: Db, notification_id: int | None) -> Notification | None:
    return load_one(db, Notification, notifications.select().where(_row.id == notification_id))


def list_ancestry(db: Db, notification: Notification) -> list[Notification]:
    """Return `notification` and its ancestors on the same channel, nearest first."""
    ancestry = [notification]
    while (parent := get_notification(db, ancestry[-1].parent_id)) and parent.channel == notification.channel:
        ancestry.append(parent)
    return ancestry


def find_by_post_id(db: Db, post_id: str, channels: Collection[str] = ()) -> Notification | None:
    """Return the notification that has this post. `channels` disambiguates ids of two Telegram bots."""
    query = notifications.select().join(posts, posts.c.notification_id == _row.id)
    query = query.where(posts.c.post_id == post_id)
    if channels:
        query = query.where(_row.channel.in_(channels))
    return load_one(db, Notification, query.order_by(posts.c.notification_id.desc()).limit(1))


def list_pending(db: Db) -> list[Notification]:
    query = notifications.select().where(IS_PENDING).order_by(_row.channel, _row.id)
    return load_all(db, Notification, query)


def count_pending(db: Db, channel: str, key_prefix: str) -> int:
    conditions = IS_PENDING, _row.channel == channel, _row.key.startswith(key_prefix, autoescape=True)
    return db.scalar(sa.select(sa.func.count()).where(*conditions)) or 0


def list_for_incident(db: Db, incident_id: int, start: datetime, end: datetime) -> list[Notification]:
    """Return the notifications about the incident that were created from `start` to `end`."""
    # The text match only narrows the scan: JSON containment is written differently in each database.
    is_mentioned = notifications.c.incident_ids.cast(sa.Text).contains(str(incident_id))
    candidates = _list_notifications(db, notifications.c.created_at.between(start, end), is_mentioned)
    return [notification for notification in candidates if incident_id in notification.incident_ids]


def list_recent_alerts(db: Db, since: datetime, limit: int) -> list[Notification]:
    """Return the sent alerts, among the last `limit` notifications, that were created after `since`."""
    first_id = sa.select(sa.func.max(_row.id) - limit).scalar_subquery()
    is_sent_alert = sa.and_(_row.purpose == Purpose.ALERT, _row.state == NotificationState.SENT)
    return _list_notifications(db, _row.id > first_id, _row.created_at > since, is_sent_alert)


def list_by_key(db: Db, key: str) -> list[Notification]:
    """Return the copies of one message, one for each channel that it was queued on."""
    return _list_notifications(db, _row.key == key)


def list_uncopied(db: Db, channel: str, target_channel: str) -> list[Notification]:
    """Return the pending notifications of `channel`, except follow-ups, that `target_channel` lacks."""
    copies = notifications.alias()
    has_copy = sa.exists().where(copies.c.key == _row.key, copies.c.channel == target_channel)
    is_queued = sa.and_(IS_PENDING, _DEFAULT_ADDRESS, _row.channel == channel)
    return _list_notifications(db, is_queued, _row.purpose.not_in(AMENDMENTS), ~has_copy)


def list_active_queues(db: Db) -> list[tuple[str, str]]:
    """Return each (channel, address) that has pending notifications."""
    query = sa.select(_row.channel, _row.address).where(IS_PENDING).distinct()
    return [(channel, address) for channel, address in db.execute(query)]


def load_queue(db: Db, channel: str, address: str = "") -> ChannelQueue:
    query = _QUEUE_ENTRIES.where(_row.channel == channel, _row.address == address)
    rows = db.execute(query.order_by(_row.id))
    return ChannelQueue(get_channel_state(db, channel, address), [QueueEntry(*row) for row in rows])


def get_unclaimed(db: Db, notification_id: int, now: datetime) -> QueueEntry | None:
    """Return the notification's queue entry if it is pending and no process holds its lease."""
    query = _QUEUE_ENTRIES.where(_row.id == notification_id, row_leases.is_unclaimed(notifications, now))
    row = db.execute(query).first()
    return QueueEntry(*row) if row else None


def claim_notification(db: Db, notification_id: int, now: datetime, lease_duration: timedelta) -> None:
    """Lease the notification. Call this in the transaction that found its queue not busy."""
    _update_notification(db, notification_id, **row_leases.build_lease(now, lease_duration))


def is_lease_lost(db: Db, notification_id: int, claimed_until: datetime) -> bool:
    """Return whether another process claimed or finished the notification after this lease expired."""
    # A correction of the clock moves the expiry back, whereas a later claim has a later expiry.
    is_corrected = sa.and_(row_leases.is_own_claim(notifications), _row.claimed_until < claimed_until)
    is_own_lease = sa.or_(_row.claimed_until == claimed_until, _row.claimed_until.is_(None), is_corrected)
    return not db.scalar(sa.select(sa.exists().where(_row.id == notification_id, IS_PENDING, is_own_lease)))


def release_dead_claims(db: Db) -> None:
    row_leases.release_dead_leases(db, notifications)


def save_progress(db: Db, notification: Notification, **changes: object) -> None:
    """Save the delivery progress of `notification`, with `changes` applied, and release its lease."""
    fields = {"message", "state", "attempts", "post_ids", "error", "sent_at"}
    progress = notification.model_copy(update=changes).model_dump(include=fields)
    _update_notification(db, notification.id, **progress, **row_leases.UNCLAIMED)
    _insert_posts(db, notification.id, notification.post_ids)
    publish_on_commit(db, TOPIC)


def reset_failover(db: Db, notification_id: int) -> None:
    _update_notification(db, notification_id, failover_handled=False)


def mark_failover_handled(db: Db, notification_id: int, *, rejected: bool) -> None:
    _update_notification(db, notification_id, failover_handled=True, rejected=rejected)


def reset_backoff(db: Db) -> None:
    """Clear every backoff and failover mark. A service's Retry-After remains in effect."""
    db.execute(queue_states.update().values(retry_at=None))
    db.execute(notifications.update().where(IS_PENDING, _row.failover_handled).values(failover_handled=False))


def get_channel_state(db: Db, channel: str, address: str = "") -> ChannelState:
    query = queue_states.select().where(queue_states.c.channel == channel, queue_states.c.address == address)
    return load_one(db, ChannelState, query) or ChannelState(channel=channel, address=address)


def save_channel_state(db: Db, state: ChannelState) -> None:
    schema.upsert_rows(db, queue_states, [to_row(state)])


def list_used_channels(db: Db) -> set[str]:
    return set(db.scalars(sa.select(queue_states.c.channel)))


def delete_channel_states(db: Db, channels: Collection[str]) -> None:
    db.execute(queue_states.delete().where(queue_states.c.channel.in_(channels)))


def list_channel_health(db: Db) -> list[ChannelHealth]:
    """Return the health of each used channel, sorted by name. Only the default address counts."""
    states = db.execute(queue_states.select().where(queue_states.c.address == ""))
    rows = {row["channel"]: dict(row) for row in states.mappings()}
    query = sa.select(_row.channel, sa.func.count(), sa.func.min(_row.created_at))
    query = query.where(IS_PENDING, _DEFAULT_ADDRESS).group_by(_row.channel)
    for channel, pending_count, oldest in db.execute(query):
        rows.setdefault(channel, {"channel": channel}).update(pending=pending_count, oldest_pending=oldest)
    return [ChannelHealth.model_validate(rows[channel]) for channel in sorted(rows)]


def purge_finished(db: Db, before: datetime) -> int:
    """Delete the finished notifications created before `before`, and return their count."""
    deleted_count = db.execute(notifications.delete().where(~IS_PENDING, _row.created_at < before)).rowcount
    db.execute(threads.delete().where(~sa.exists().where(_row.id == threads.c.notification_id)))
    db.execute(posts.delete().where(~sa.exists().where(_row.id == posts.c.notification_id)))
    return deleted_count


def _list_notifications(db: Db, *conditions: sa.ColumnElement[bool]) -> list[Notification]:
    return load_all(db, Notification, notifications.select().where(*conditions).order_by(_row.id))


def _insert_posts(db: Db, notification_id: int, post_ids: tuple[str, ...]) -> None:
    if post_ids:
        rows = [{"post_id": post_id, "notification_id": notification_id} for post_id in post_ids]
        db.execute(build_insert(db, posts).on_conflict_do_nothing(), rows)


def _update_notification(db: Db, notification_id: int, **values: object) -> None:
    db.execute(notifications.update().where(_row.id == notification_id).values(values))

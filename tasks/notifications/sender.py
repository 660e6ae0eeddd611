"""Sends one conversation's queue: claim an entry, post it outside any transaction, record the result."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from itertools import takewhile

from ...blocks.channels.base import Channel, DeliveryError
from ...blocks.channels.terminal import TerminalChannel
from ...models.common.times import HOUR, MINUTE, format_duration, get_utc_now
from ...models.config.settings import TERMINAL
from ...models.failover import format_queue_name, parse_queue_name
from ...models.notifications.channel_queue import ChannelQueue
from ...models.notifications.notification import AMENDMENTS, Message, Notification, NotificationState, Purpose
from ...store import Db
from ...store.notifications import outbox
from ..runtime.context import Runtime
from . import delivery_state
from .delivery_state import handle_undeliverable, record_dropped, record_failure, record_sent

LEASE_DURATION = 2 * MINUTE
"""The lease for one post. It exceeds every channel's timeout."""
LATE_THRESHOLD = 5 * MINUTE
"""A message that is delayed by more than this gets a footnote."""
MIN_CHECKS_TO_POST_UPDATE = 10
"""A channel that cannot edit posts gets an update only if it has this many checks."""

ResultRecorder = Callable[[Db, datetime], None]


class NotificationSender:
    def __init__(self, runtime: Runtime, name: str, address: str = "") -> None:
        self._runtime, self._store, self._name, self._address = runtime, runtime.store, name, address
        self._uncommitted: ResultRecorder | None = None
        """Kept until it is committed, so that a full disk does not cause a duplicate post."""
        self._lease = (0, get_utc_now())
        """The id and lease expiry of the last claimed notification."""

    def send_next(self) -> float:
        """Make at most one post, and return the seconds until the next call."""
        self._commit_result()
        queue = self._load_queue()
        if queue.entries:
            channel, siblings = self._resolve_channel()
            self._reconcile_queue(queue, siblings)
            if queue.get_ready_entry(get_utc_now()) and (claimed := self._claim_next(siblings)):
                self._uncommitted = self._try_send(channel, *claimed)
                self._commit_result()
            queue = self._load_queue()
            if queue.list_undeliverable(get_utc_now()):
                with self._store.write_transaction() as db:
                    handle_undeliverable(db, self._runtime.config, self._name, self._address, get_utc_now())
        delay = queue.get_delay(get_utc_now())
        return (HOUR if delay is None else delay).total_seconds()

    def _load_queue(self) -> ChannelQueue:
        with self._store.read_transaction() as db:
            return outbox.load_queue(db, self._name, self._address)

    def _resolve_channel(self) -> tuple[Channel | DeliveryError, list[str]]:
        """Return this queue's channel or its load error, and the queues of the other destinations."""
        resolved = self._runtime.resolved
        name, number = parse_queue_name(resolved.config, self._name)
        removed_error = DeliveryError("it is no longer in the configuration", permanent=True)
        if name not in resolved.config.routes:
            return TerminalChannel() if name == TERMINAL else removed_error, []
        try:
            if self._address:
                return resolved.get_channel(name).copy_with_address(self._address), []
            destinations = dict(enumerate(resolved.get_channel(name).list_destinations(), 1))
        except Exception as error:
            return DeliveryError.from_exception(error), []
        siblings = [format_queue_name(name, index) for index in destinations if index != 1 and number == 1]
        return destinations.get(number, removed_error), siblings

    def _reconcile_queue(self, queue: ChannelQueue, siblings: list[str]) -> None:
        with self._store.read_transaction() as db:
            has_uncopied = any(outbox.list_uncopied(db, self._name, sibling) for sibling in siblings)
        if has_uncopied or queue.is_busy(get_utc_now()) or queue.list_early_follow_ups():
            with self._store.write_transaction() as db:
                outbox.release_dead_claims(db)
                self._prepare_queue(db, siblings)

    def _prepare_queue(self, db: Db, siblings: list[str]) -> None:
        delivery_state.merge_follow_ups(db, self._name, self._address, get_utc_now())
        for sibling in siblings:
            for notification in outbox.list_uncopied(db, self._name, sibling):
                delivery_state.enqueue_copy(db, notification, sibling)

    def _claim_next(self, siblings: list[str]) -> tuple[Notification, list[Notification]] | None:
        """Lease the next ready notification. Return it and its ancestors in this queue, nearest first."""
        with self._store.write_transaction() as db:
            self._prepare_queue(db, siblings)
            now = get_utc_now()
            ready_entry = outbox.load_queue(db, self._name, self._address).get_ready_entry(now)
            if not ready_entry or not (notification := outbox.get_notification(db, ready_entry.id)):
                return None
            outbox.claim_notification(db, notification.id, now, LEASE_DURATION)
            self._lease = (notification.id, now + LEASE_DURATION)
            ancestors = outbox.list_ancestry(db, notification)[1:]
            return notification, list(takewhile(lambda parent: parent.address == self._address, ancestors))

    def _try_send(
        self, channel: Channel | DeliveryError, notification: Notification, ancestors: list[Notification]
    ) -> ResultRecorder:
        if isinstance(channel, DeliveryError):
            return partial(record_failure, notification, channel)
        root = next((parent for parent in reversed(ancestors) if parent.post_ids), None)
        thread = notification.thread or (root.thread or root.post_ids[0] if root else None)
        try:
            if notification.purpose in AMENDMENTS:
                return self._send_follow_up(channel, notification, next(iter(ancestors), None), thread)
            message = _add_delay_footnote(notification, get_utc_now())
            return self._post_next_part(channel, notification, message, thread)
        except Exception as error:
            return partial(record_failure, notification, DeliveryError.from_exception(error))

    def _post_next_part(
        self, channel: Channel, notification: Notification, message: Message, thread: str | None
    ) -> ResultRecorder:
        parts, post_ids = self._split_message(channel, message), notification.post_ids
        if post_ids and notification.incident_ids:
            thread = thread or post_ids[0]
        # A configuration change between two parts can change the limits, and so reduce the part count.
        part = parts[min(len(post_ids), len(parts) - 1)]
        key = f"{notification.key}/{notification.created_at.isoformat()}/{len(post_ids)}"
        post_ids += (channel.post_idempotently(key, part, thread),)
        posted = notification.model_copy(update={"message": message, "post_ids": post_ids})
        return partial(self._record_success, channel.min_post_interval, posted, len(post_ids) >= len(parts))

    def _send_follow_up(
        self, channel: Channel, follow_up: Notification, parent: Notification | None, thread: str | None
    ) -> ResultRecorder:
        if parent is None or parent.state is not NotificationState.SENT:
            return partial(record_dropped, follow_up, "its alert was not delivered there")
        merged = parent.with_follow_up(follow_up)
        parts = self._split_message(channel, merged.message)
        fits_one_post = len(parts) == len(parent.post_ids) == 1 and not follow_up.post_ids
        if fits_one_post and channel.edit_message(parent.post_ids[0], parts[0]):
            return partial(self._record_success, channel.min_post_interval, follow_up, True, edited=merged)
        is_update = follow_up.purpose is Purpose.UPDATE
        if is_update and not channel.has_edits and len(follow_up.checks) < MIN_CHECKS_TO_POST_UPDATE:
            reason = "the channel cannot edit posts, so the next reminder or the recovery lists it"
            return partial(record_dropped, follow_up, reason)
        # Without a severity, it does not look like a second alert.
        message = follow_up.message.model_copy(update={"severity": None})
        if not (channel.has_threads or is_update):
            message = message.model_copy(update={"title": f"Diagnosis: {message.title}"})
        return self._post_next_part(channel, follow_up, message, thread)

    def _split_message(self, channel: Channel, message: Message) -> list[Message]:
        """Split `message`, without its buttons if chat is disabled. A non-default address implies chat."""
        has_chat = self._address or (channel.allowed_users and channel.get_connection_key())
        return channel.split_message(message if has_chat else message.model_copy(update={"buttons": ()}))

    def _record_success(
        self,
        min_interval: timedelta,
        notification: Notification,
        is_complete: bool,
        db: Db,
        now: datetime,
        edited: Notification | None = None,
    ) -> None:
        state = outbox.get_channel_state(db, self._name, self._address)
        outbox.save_channel_state(db, state.with_success(now, min_interval))
        if edited:
            outbox.save_progress(db, edited)
        if is_complete:
            record_sent(db, self._runtime.config, notification, now)
        else:
            outbox.save_progress(db, notification)

    def _commit_result(self) -> None:
        if self._uncommitted:
            with self._store.write_transaction() as db:
                if not outbox.is_lease_lost(db, *self._lease):
                    self._uncommitted(db, get_utc_now())
            self._uncommitted = None


def _add_delay_footnote(notification: Notification, now: datetime) -> Message:
    if notification.post_ids or now - notification.not_before < LATE_THRESHOLD:
        return notification.message
    age = format_duration(now - notification.created_at)
    return notification.message.with_footnote(f"Delayed: this is from {age} ago.")

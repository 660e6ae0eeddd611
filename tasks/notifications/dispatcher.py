"""Drains the outbox with one thread per conversation, so that a hung request delays no other."""

import time
from datetime import timedelta

from ...models.common.times import SECOND, get_utc_now
from ...models.failover import parse_queue_name
from ...models.notifications.notification import Notification
from ...store.notifications import outbox
from ..config.resolved_config import ResolvedConfig
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .sender import NotificationSender

POLL_INTERVAL_S = 2.0
"""The polling interval for notifications that another process queued."""
STOP_TIMEOUT_S = 5.0


class NotificationDispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._applied_config: ResolvedConfig | None = None
        self._senders: dict[tuple[str, str], PeriodicWorker] = {}
        self._worker = PeriodicWorker("delivery", self._dispatch_queues, runtime.store, [outbox.TOPIC])

    def start(self) -> None:
        self._reset_backoff()
        self._worker.start()

    def stop(self) -> None:
        """Stop all threads, waiting up to `STOP_TIMEOUT_S` for posts in flight to be recorded."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        self._worker.stop(STOP_TIMEOUT_S)
        senders = list(self._senders.values())
        for sender in senders:
            sender.stop(0)
        for sender in senders:
            sender.stop(max(deadline - time.monotonic(), 0))

    def _reset_backoff(self) -> None:
        """Retry everything now, since a restart or a configuration change may have fixed a channel."""
        resolved = self._runtime.resolved
        with self._runtime.store.write_transaction() as db:
            outbox.release_dead_claims(db)
            outbox.reset_backoff(db)
        self._applied_config = resolved

    def _dispatch_queues(self) -> float:
        if self._applied_config is not self._runtime.resolved:
            self._reset_backoff()
        with self._runtime.store.read_transaction() as db:
            active_queues, used_channels = outbox.list_active_queues(db), outbox.list_used_channels(db)
        for queue_key in active_queues:
            self._ensure_sender(*queue_key).trigger_now()
        for channel, address in self._senders.keys() - active_queues:
            if address:  # the number of conversations is unbounded
                self._senders.pop((channel, address)).stop(0)
        config, active_channels = self._runtime.config, {channel for channel, _ in active_queues}
        idle_channels = used_channels - active_channels
        removed = [name for name in idle_channels if parse_queue_name(config, name)[0] not in config.routes]
        if removed:
            with self._runtime.store.write_transaction() as db:
                outbox.delete_channel_states(db, removed)
        return POLL_INTERVAL_S

    def _ensure_sender(self, channel: str, address: str) -> PeriodicWorker:
        if (queue_key := (channel, address)) not in self._senders:
            send_next = NotificationSender(self._runtime, channel, address).send_next
            self._senders[queue_key] = PeriodicWorker(f"channel-{channel}", send_next, self._runtime.store)
            self._senders[queue_key].start()
        return self._senders[queue_key]


def deliver_pending(runtime: Runtime, timeout: timedelta) -> list[Notification]:
    """Send the due notifications, retrying until `timeout`, and return those that are still pending."""
    deadline_s = time.monotonic() + timeout.total_seconds()
    dispatcher = NotificationDispatcher(runtime)
    dispatcher.start()
    try:
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            now = get_utc_now()
            with runtime.store.read_transaction() as db:
                queues = [outbox.load_queue(db, *queue_key) for queue_key in outbox.list_active_queues(db)]
            if not any(queue.can_progress(now, now + SECOND * remaining_s) for queue in queues):
                break
            time.sleep(0.05)
    finally:
        dispatcher.stop()
    with runtime.store.read_transaction() as db:
        return outbox.list_pending(db)

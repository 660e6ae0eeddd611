"""The send queue of one conversation: ordering, throttling, backoff and failover rules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from ..common.backoff import compute_backoff
from ..common.base import Model
from ..common.masking import Masked
from ..common.times import DAY, HOUR, MINUTE, SECOND
from .notification import AMENDMENTS, Purpose

MAX_BACKOFF = 15 * SECOND
PERMANENT_ERROR_RETRY_INTERVAL = MINUTE
MAX_RETRY_AFTER = HOUR
FAILOVER_DELAY = 3 * MINUTE
"""How long a channel may have transient failures before its alerts fail over."""
REJECTED_ALERT_TTL = 7 * DAY
"""How long an undelivered alert is retried on a channel with a permanent error."""
MIN_FAILURES_TO_EXPIRE = DAY // PERMANENT_ERROR_RETRY_INTERVAL
"""A day of retries. Age alone does not expire an alert, because the clock may have been set forward."""
ATTEMPTS_PER_ROUND = 5
"""After this many attempts the next notification is tried, in case the failure is specific to this one."""
REPLY_BURST_SIZE = 2
"""How many replies may bypass the throttle. The services allow short bursts; only replies use them."""


class ChannelState(Model):
    """The delivery state of a channel at one address, shared by all processes."""

    channel: str
    address: str = ""
    last_sent: datetime | None = None
    throttled_until: datetime | None = None
    """Only replies are posted before this time, which is set by the service's rate limit or Retry-After."""
    replies_throttled_until: datetime | None = None
    error: Masked = ""
    permanent: bool = False
    failures: int = 0
    failing_since: datetime | None = None
    retry_at: datetime | None = None
    """The earliest retry of a failed notification. A first attempt does not wait for it."""

    def with_success(self, now: datetime, min_interval: timedelta) -> ChannelState:
        burst_window = REPLY_BURST_SIZE * min_interval
        throttled_until = now + _get_remaining_time(self.throttled_until, now, burst_window) + min_interval
        return ChannelState(
            channel=self.channel,
            address=self.address,
            last_sent=now,
            throttled_until=throttled_until,
            replies_throttled_until=throttled_until - burst_window,
        )

    def with_failure(
        self, now: datetime, error: str, permanent: bool = False, retry_after_s: float | None = None
    ) -> ChannelState:
        backoff = compute_backoff(self.failures, SECOND, MAX_BACKOFF)
        retry_after = SECOND * min(retry_after_s or 0, MAX_RETRY_AFTER.total_seconds())
        return ChannelState(
            channel=self.channel,
            address=self.address,
            last_sent=self.last_sent,
            throttled_until=now + retry_after,
            replies_throttled_until=now + retry_after,
            error=error,
            permanent=permanent,
            failures=self.failures + 1,
            failing_since=self.failing_since or now,
            retry_at=now + (PERMANENT_ERROR_RETRY_INTERVAL if permanent else retry_after or backoff),
        )

    def is_down(self, now: datetime) -> bool:
        return self.permanent or now - (self.failing_since or now) >= FAILOVER_DELAY

    def get_delay(self, now: datetime, *, retry: bool, reply: bool = False) -> timedelta:
        """Return the time until the next post is allowed."""
        throttled_until = self.replies_throttled_until if reply else self.throttled_until
        throttle_delay = _get_remaining_time(throttled_until, now, MAX_RETRY_AFTER if self.error else MINUTE)
        retry_delay = _get_remaining_time(self.retry_at, now, PERMANENT_ERROR_RETRY_INTERVAL)
        return max(throttle_delay, retry_delay) if retry else throttle_delay


def _get_remaining_time(deadline: datetime | None, now: datetime, max_delay: timedelta) -> timedelta:
    """Return the time until `deadline`, or zero if it exceeds `max_delay`: then the clock was set back."""
    return deadline - now if deadline and now < deadline <= now + max_delay else timedelta()


class QueueEntry(NamedTuple):
    """A pending notification without its message, so that a long queue is cheap to load."""

    id: int
    purpose: str
    created_at: datetime
    not_before: datetime
    incident_ids: list[int]
    parent_id: int | None = None
    attempts: int = 0
    failover_handled: bool = False
    """Whether its channel's failure was handled since the last attempt or restart."""
    rejected: bool = False
    """Whether that failure was permanent."""
    claimed_until: datetime | None = None


@dataclass(frozen=True)
class ChannelQueue:
    state: ChannelState
    entries: list[QueueEntry]
    """Oldest first."""

    def is_busy(self, now: datetime) -> bool:
        """Return whether any process holds a lease. A conversation has at most one post in flight."""
        return any(entry.claimed_until and entry.claimed_until > now for entry in self.entries)

    def get_next_entry(self, now: datetime) -> QueueEntry | None:
        """Return the entry to send next, regardless of throttling and backoff."""

        def get_sort_key(entry: QueueEntry) -> tuple[int, bool]:
            round_count = -(-entry.attempts // ATTEMPTS_PER_ROUND) if self.state.error else 0
            return round_count, entry.purpose != Purpose.REPLY  # replies first: a user is waiting

        return min(self._iter_unblocked(now, is_blocking=lambda _: True), key=get_sort_key, default=None)

    def get_ready_entry(self, now: datetime) -> QueueEntry | None:
        """Return the entry that can be posted at `now`, if any."""
        entry = self.get_next_entry(now)
        return None if entry is None or self.is_busy(now) or self._get_entry_delay(entry, now) else entry

    def get_delay(self, now: datetime) -> timedelta | None:
        """Return the time until an entry becomes ready, or None if waiting alone makes none ready."""
        delays = [entry.not_before - now for entry in self.entries if entry.not_before > now]
        if (next_entry := self.get_next_entry(now)) and not self.is_busy(now):
            delays.append(self._get_entry_delay(next_entry, now))
        return min(delays, default=None)

    def list_early_follow_ups(self) -> list[QueueEntry]:
        """Return the follow-ups whose parent is still pending."""
        follow_ups = (entry for entry in self.entries if entry.purpose in AMENDMENTS)
        pending_ids = {entry.id for entry in self.entries}
        return [entry for entry in follow_ups if entry.parent_id in pending_ids]

    def list_undeliverable(self, now: datetime) -> list[QueueEntry]:
        """Return the entries to fail over or abandon because the channel is down, in delivery order."""
        if self.is_busy(now) or not self.state.is_down(now):
            return []
        return [
            entry
            for entry in self._iter_unblocked(now, is_blocking=lambda entry: entry.not_before > now)
            # An entry that cannot fail over is abandoned only after an attempt of its own.
            if (entry.purpose == Purpose.ALERT or entry.attempts)
            and (
                not entry.failover_handled
                or (self.state.permanent and not entry.rejected)
                or self.should_abandon(entry, now)
            )
        ]

    def should_abandon(self, entry: QueueEntry, now: datetime) -> bool:
        is_old = now - entry.created_at > REJECTED_ALERT_TTL
        is_expired = is_old and self.state.failures >= MIN_FAILURES_TO_EXPIRE
        return self.state.permanent and (entry.purpose != Purpose.ALERT or is_expired)

    def can_progress(self, now: datetime, deadline: datetime) -> bool:
        """Return whether a due entry could be sent or failed over before `deadline`."""
        if self.is_busy(now) or self.list_undeliverable(now):
            return True
        if (entry := self.get_next_entry(now)) is None:
            return False
        delay = self._get_entry_delay(entry, now)
        return not delay if self.state.permanent else now + delay < deadline

    def _get_entry_delay(self, entry: QueueEntry, now: datetime) -> timedelta:
        return self.state.get_delay(now, retry=entry.attempts > 0, reply=entry.purpose == Purpose.REPLY)

    def _iter_unblocked(
        self, now: datetime, is_blocking: Callable[[QueueEntry], bool]
    ) -> Iterator[QueueEntry]:
        """Yield the due entries that no earlier entry of the same incident or thread blocks."""
        blocking_ids: set[int] = set()
        blocked_incidents: set[int] = set()
        for entry in self.entries:
            if entry.purpose == Purpose.REPLY:  # not ordered with an incident's notifications
                if entry.not_before <= now:
                    yield entry
                continue
            is_blocked = entry.parent_id in blocking_ids or blocked_incidents.intersection(entry.incident_ids)
            if not is_blocked and entry.not_before <= now:
                yield entry
            if is_blocked or is_blocking(entry):
                blocking_ids.add(entry.id)
                blocked_incidents.update(entry.incident_ids)

"""The `[peers.NAME]` settings, and the rate limits for a peer's requests and signals."""

from datetime import datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, Self
from uuid import NAMESPACE_URL, uuid5

from pydantic import BeforeValidator, Field

from ..common.base import ConfigSection, Model, coerce_to_list
from ..common.times import DAY, HOUR, MINUTE, format_duration

IDLE_RESET_PERIOD = 10 * MINUTE
"""After this idle period, a peer's count of consecutive replies is reset."""
MAX_REQUEST_AGE = HOUR
MAX_SIGNALS_PER_MINUTE = 600
MAX_EVENTS_PER_HOUR = 20
"""Per peer. Further `peer.silence` occurrences are only counted, to bound the event log."""

Names = Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)]


def derive_stable_id(prefix: str, *parts: str) -> str:
    """Return an id that depends only on `parts`, so that the hub deduplicates retries of one message."""
    return f"{prefix}_{uuid5(NAMESPACE_URL, repr(parts))}"


class PeerAccess(ConfigSection):
    """Applies to a peer that has `mayAsk` in the registry."""

    checks: Names = ("*",)
    """Names or globs of the checks that are visible to the peer."""
    tools: Names = ()
    """The tools that the LLM may call for the peer. Assume that the peer can read their output."""
    answers_in_a_row: Annotated[int, Field(ge=1, le=100)] = 5
    """The maximum number of consecutive replies. It resets after the peer is idle for 10 minutes."""
    answers_a_day: Annotated[int, Field(ge=1, le=1000)] = 20
    """The maximum number of replies in any 24 hours."""

    def is_check_visible(self, check: str) -> bool:
        return any(fnmatchcase(check, pattern) for pattern in self.checks)


class NoReplyReason(StrEnum):
    """Why a request received no reply, or a message produced no signal."""

    NOT_ALLOWED = "not allowed"
    STALE = "stale"
    EMPTY = "empty"
    CONSECUTIVE_LIMIT = "in a row"
    DAILY_LIMIT = "a day"
    UNSENT = "unsent"
    RATE_LIMIT = "flood"

    @property
    def description(self) -> str:
        cause = {
            NoReplyReason.NOT_ALLOWED: "the peer does not have mayAsk",
            NoReplyReason.STALE: f"the request was older than {format_duration(MAX_REQUEST_AGE)}",
            NoReplyReason.EMPTY: "the request had no text",
            NoReplyReason.CONSECUTIVE_LIMIT: "the peer reached answers_in_a_row "
            f"and was not idle for {format_duration(IDLE_RESET_PERIOD)}",
            NoReplyReason.DAILY_LIMIT: "the peer reached answers_a_day",
            NoReplyReason.UNSENT: "the hub did not accept the reply",
            NoReplyReason.RATE_LIMIT: f"the peer sent over {MAX_SIGNALS_PER_MINUTE} per minute",
        }[self]
        outcome = "produced no signal" if self is NoReplyReason.RATE_LIMIT else "received no reply"
        return f"{outcome}, because {cause}"


class NoReplyCounter(Model):
    count: int
    last_at: datetime
    last_id: str


class FixedWindowCounter(Model):
    """Counts occurrences within one clock minute or hour, identified by `number`."""

    number: int = 0
    count: int = 0

    def increment_count(self, window: int) -> FixedWindowCounter:
        return FixedWindowCounter(number=window, count=self.count + 1 if window == self.number else 1)


class PeerUsage(Model):
    """Rate limit counters. They are per peer, because a peer can start a new conversation at any time."""

    replies: tuple[datetime, ...] = ()
    """The reply times in the last 24 hours."""
    reply_streak: int = 0
    last_active_at: datetime | None = None
    """The time of the latest request or reply."""
    no_replies: dict[NoReplyReason, NoReplyCounter] = {}
    signals: FixedWindowCounter = FixedWindowCounter()
    events: FixedWindowCounter = FixedWindowCounter()

    def list_recent_replies(self, now: datetime) -> tuple[datetime, ...]:
        return tuple(sent_at for sent_at in self.replies if abs(now - sent_at) < DAY)

    def get_streak(self, at: datetime) -> int:
        is_active = self.last_active_at and -DAY < at - self.last_active_at < IDLE_RESET_PERIOD
        return self.reply_streak if is_active else 0

    def get_rejection_reason(self, access: PeerAccess, at: datetime, now: datetime) -> NoReplyReason | None:
        """Return why a request made `at` gets no reply. Not even an error is sent: an LLM would answer it."""
        if now - at > MAX_REQUEST_AGE:
            return NoReplyReason.STALE
        if self.get_streak(at) >= access.answers_in_a_row:
            return NoReplyReason.CONSECUTIVE_LIMIT
        is_exhausted = len(self.list_recent_replies(now)) >= access.answers_a_day
        return NoReplyReason.DAILY_LIMIT if is_exhausted else None

    def with_request(self, at: datetime) -> Self:
        """Record a rejected request. It counts as activity, so it restarts the idle period."""
        streak = self.get_streak(at)
        last_active_at = max(at, self.last_active_at or at) if streak else at
        return self.model_copy(update={"reply_streak": streak, "last_active_at": last_active_at})

    def with_accepted_request(self, at: datetime, now: datetime) -> Self:
        streak, replies = self.get_streak(at) + 1, (*self.list_recent_replies(now), now)
        return self.model_copy(update={"reply_streak": streak, "last_active_at": now, "replies": replies})

    def with_reply(self, now: datetime) -> Self:
        """Record a sent reply. The idle period starts now, however long the reply took."""
        return self.model_copy(update={"last_active_at": now})

    def with_no_reply(self, reason: NoReplyReason, message_id: str, now: datetime) -> Self:
        previous_count = self.no_replies[reason].count if reason in self.no_replies else 0
        counter = NoReplyCounter(count=previous_count + 1, last_at=now, last_id=message_id)
        events = self.events.increment_count(int(now.timestamp() // 3600))
        return self.model_copy(update={"no_replies": self.no_replies | {reason: counter}, "events": events})

    def with_signal(self, received_at: datetime) -> Self:
        signals = self.signals.increment_count(int(received_at.timestamp() // 60))
        return self.model_copy(update={"signals": signals})

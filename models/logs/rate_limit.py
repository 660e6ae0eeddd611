"""The rate limit of a log check, and the alerts that it has deferred."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

from pydantic import model_validator

from ..common.base import Model
from ..common.text import truncate_text
from ..common.times import HOUR, SECOND
from .levels import LogLevel
from .patterns import NotifyReason

# Each log has a token bucket, which is charged for each notification and for each alert in it.
BUCKET_CAPACITY, REFILL_PER_HOUR, MESSAGE_COST, ALERT_COST = 240, 45, 8, 1
CRITICAL_RESERVE = 40
DIAGNOSIS_THRESHOLD = BUCKET_CAPACITY // 2
# A second bucket pays for the list at the end of a flood, so that the flood cannot starve it.
LIST_CAPACITY, LISTS_PER_HOUR = 12, 4
FLOOD_END_GAP = 30 * SECOND
"""A flood has ended once no further alert has been deferred for this long."""
MAX_DEFERRED_ALERTS, MAX_HEADLINE_LENGTH = 500, 200


class PendingAlert(Model):
    """An alert as the rate limit sees it. If deferred, it becomes one line of a list."""

    pattern_id: str
    reason: NotifyReason = NotifyReason.NEW
    level: LogLevel
    headline: str
    line_number: int
    rate: int = 1
    """The pattern's records per minute."""
    target_keys: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.pattern_id, self.target_keys


class SuppressedRecords(Model):
    """What the rate limit has deferred since the last list."""

    record_count: int = 0
    alerts: tuple[PendingAlert, ...] = ()
    """In the order of deferral."""
    deferred_at: datetime | None = None
    """When an alert was last added."""
    is_truncated: bool = False
    """Whether alerts were dropped because there were more than `MAX_DEFERRED_ALERTS`."""

    @model_validator(mode="before")
    @classmethod
    def _convert_single_quote(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Accept the format of release 0.2.0, which stored only the most severe record."""
        if "quote" not in data:
            return data
        alert = {**data, "headline": truncate_text(data["quote"].partition("\n")[0], MAX_HEADLINE_LENGTH)}
        return {**data, "alerts": [alert], "is_truncated": data["record_count"] > 1}

    def with_alerts(self, added: Sequence[PendingAlert], record_count: int, now: datetime) -> Self:
        """Return a copy with `added`. Beyond the limit, the oldest of the least severe alerts are dropped."""
        by_key = {alert.key: alert for alert in self.alerts}
        for alert in added:
            by_key[alert.key] = max(by_key.get(alert.key, alert), alert, key=lambda item: item.level)
        kept_keys = set(sorted(by_key, key=lambda key: by_key[key].level)[-MAX_DEFERRED_ALERTS:])
        changes = {
            "record_count": self.record_count + record_count,
            "alerts": tuple(alert for key, alert in by_key.items() if key in kept_keys),
            "deferred_at": now if len(by_key) > len(self.alerts) else self.deferred_at,
            "is_truncated": self.is_truncated or len(by_key) > MAX_DEFERRED_ALERTS,
        }
        return self.model_copy(update=changes)

    def without_alerts(self, sent: Sequence[PendingAlert]) -> Self:
        """Return a copy without the alerts that one in `sent` covers, at the same or a higher level."""
        levels = {alert.key: alert.level for alert in sent}
        remaining = tuple(
            alert for alert in self.alerts if alert.level > levels.get(alert.key, LogLevel.QUIET)
        )
        return self.model_copy(update={"alerts": remaining})


class LogRateLimit(Model):
    """Limits the notifications and LLM cost of a log that keeps producing new patterns."""

    tokens: float = BUCKET_CAPACITY
    list_tokens: float = LIST_CAPACITY
    updated_at: datetime | None = None
    suppressed: SuppressedRecords | None = None

    @property
    def deferred_pattern_ids(self) -> set[str]:
        return {alert.pattern_id for alert in self.suppressed.alerts} if self.suppressed else set()

    def get_tokens(self, now: datetime) -> float:
        return min(self.tokens + self._get_elapsed_hours(now) * REFILL_PER_HOUR, BUCKET_CAPACITY)

    def get_list_tokens(self, now: datetime) -> float:
        return min(self.list_tokens + self._get_elapsed_hours(now) * LISTS_PER_HOUR, LIST_CAPACITY)

    def can_notify(self, now: datetime) -> bool:
        """Return whether the tokens cover a notification with one alert below the critical level."""
        return self.get_tokens(now) >= CRITICAL_RESERVE + MESSAGE_COST + ALERT_COST

    def is_list_due(self, now: datetime) -> bool:
        if self.suppressed is None:
            return False
        deferred_at = self.suppressed.deferred_at
        has_flood_ended = deferred_at is None or abs(now - deferred_at) >= FLOOD_END_GAP
        return self.can_notify(now) or (has_flood_ended and self.get_list_tokens(now) >= 1)

    def with_charge(self, tokens: float, list_tokens: float, now: datetime) -> Self:
        changes = {
            "tokens": max(self.get_tokens(now) - tokens, 0),
            "list_tokens": self.get_list_tokens(now) - list_tokens,
            "updated_at": now,
        }
        return self.model_copy(update=changes)

    def _get_elapsed_hours(self, now: datetime) -> float:
        return max((now - (self.updated_at or now)) / HOUR, 0)

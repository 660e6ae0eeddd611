"""Notifies the user directly, bypassing the outbox, while the alert pipeline cannot write to the database."""

import logging
import socket
from collections.abc import Callable, Collection
from datetime import datetime

from ...models.checks.readings import Status
from ...models.common.backoff import compute_backoff
from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception, truncate_text
from ...models.common.times import HOUR, MINUTE, SECOND, format_duration, get_utc_now
from ...models.failover import sort_by_preference
from ...models.notifications.notification import Message, MessageSection
from ...store import alerts
from ..config.resolved_config import ResolvedConfig
from ..runtime.context import Runtime

log = logging.getLogger(__name__)

GRACE_PERIOD = 10 * SECOND
"""Longer than a database restart."""
POLL_INTERVAL_S = 5.0


class DirectSender:
    def __init__(
        self, runtime: Runtime, get_error: Callable[[], str], get_failing: Callable[[], Collection[str]]
    ) -> None:
        """`get_error` returns the pipeline's error, and `get_failing` the checks with unstored failures."""
        self._runtime, self._get_error, self._get_failing = runtime, get_error, get_failing
        self._outage_started_at: datetime | None = None
        self._last_error_at = get_utc_now()
        self._notified_at: datetime | None = None
        self._reported_checks: set[str] = set()
        self._sent_count = 0
        self._cause = ""

    def check_outage(self, now: datetime | None = None) -> float:
        now = now or get_utc_now()
        self._clamp_timestamps(now)
        if error_text := self._get_error():
            self._outage_started_at = self._outage_started_at or now
            self._last_error_at, self._cause = now, error_text
            failing_checks = set(self._get_failing())
            is_due = now - self._outage_started_at >= GRACE_PERIOD and self._is_due(failing_checks, now)
            if is_due and self._notify_outage(failing_checks):
                self._notified_at, self._sent_count = now, self._sent_count + 1
                self._reported_checks |= failing_checks
        # Recovery also has a grace period, because a full disk accepts an occasional write.
        elif self._outage_started_at and now - self._last_error_at >= GRACE_PERIOD:
            if self._notified_at:
                self._report_recovery(self._outage_started_at, now)
            self._outage_started_at = self._notified_at = None
            self._reported_checks, self._sent_count = set(), 0
        return POLL_INTERVAL_S

    def _clamp_timestamps(self, now: datetime) -> None:
        """Move the timestamps that are in the future, because the clock was set back, to `now`."""
        self._outage_started_at = self._outage_started_at and min(self._outage_started_at, now)
        self._notified_at = self._notified_at and min(self._notified_at, now)
        self._last_error_at = min(self._last_error_at, now)

    def _is_due(self, failing_checks: set[str], now: datetime) -> bool:
        """Return whether to notify: with backoff if a new check is failing, else every six hours."""
        backoff = compute_backoff(self._sent_count - 1, MINUTE, 32 * MINUTE)
        interval = 6 * HOUR if failing_checks <= self._reported_checks else backoff
        return not self._notified_at or now - self._notified_at >= interval

    def _notify_outage(self, failing_checks: set[str]) -> bool:
        text = f"{self._cause}\nChecks keep running, and their alerts are deferred until this is fixed."
        sections = [MessageSection(text=text)]
        if failing_checks:
            names = truncate_text(", ".join(sorted(failing_checks)), 2000)
            sections.append(MessageSection(heading="Failing at their last probe", text=names))
        message = Message(
            title="Pulse can't store its alerts",
            severity=Status.CRITICAL,
            sections=tuple(sections),
            footer=socket.gethostname(),
        )
        return post_directly(self._runtime.resolved, message)

    def _report_recovery(self, since: datetime, now: datetime) -> None:
        summary = f"Alerts are stored again, after {format_duration(now - since)}. Cause: {self._cause}"
        with self._runtime.store.write_transaction() as db:
            alerts.add_internal_alert(db, f"lifeline/{since.isoformat()}", summary, now, Status.WARN)


def post_directly(resolved: ResolvedConfig, message: Message) -> bool:
    """Post `message` to the first channel that works, and return whether one did."""
    for name in sort_by_preference(resolved.config, resolved.config.routes):
        try:
            channel = resolved.get_channel(name)
            for part in channel.split_message(message):
                channel.post_message(part)
        except Exception as error:
            log.debug("Direct notification to %s failed: %s", name, mask_secrets(format_exception(error)))
        else:
            return True
    return False

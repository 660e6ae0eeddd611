"""Finds the posts that already report the first errors of a log's sustained error rate."""

from datetime import datetime, timedelta

from ...models.alerts.alert import Alert
from ...models.logs.error_rate import MIN_BUCKET, MIN_ERRORS_PER_MINUTE, format_sustained_cause
from ...store import Db, alerts
from ...store.notifications import outbox

_WINDOW_BUCKETS = 4
_MAX_ROWS_READ = 200


def find_burst_posts(db: Db, opened: Alert, interval: timedelta, now: datetime) -> dict[str, int]:
    """Return the ids, by channel, of the notifications that the incident of `opened` continues.

    They reported a diagnosed burst of the same pattern, at no lower severity, while the rate built up.
    """
    since = now - _WINDOW_BUCKETS * max(interval, MIN_BUCKET)
    raised_times = [
        alert.raised_at
        for alert in alerts.list_without_incident(db, since, _MAX_ROWS_READ)
        if (alert.check, format_sustained_cause(alert.part)) == (opened.check, opened.cause)
        and alert.needs_diagnosis
        and alert.record_count >= MIN_ERRORS_PER_MINUTE
        and alert.severity.rank >= opened.severity.rank
        and not alert.hold_reason
    ]
    if not raised_times:
        return {}
    return {
        notification.channel: notification.id
        for notification in reversed(outbox.list_recent_alerts(db, min(raised_times), _MAX_ROWS_READ))
        if opened.check in notification.checks and not notification.parent_id
    }

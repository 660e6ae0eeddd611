"""A check's metric history and uptime."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from ...models.changes import Change
from ...models.common.times import HOUR
from ...models.events import Event
from ...models.incidents.incident import Incident
from ...models.metrics.anomaly import ANOMALY_EVENT
from ...models.metrics.history import (
    FIVE_MINUTES,
    UPTIME_PERIODS,
    Rollup,
    Uptime,
    floor_time,
)
from ...store import changes, events, incidents
from ...store.checks import states
from ...store.metrics import history
from ..queries.metrics import read_metric_points
from ..runtime.context import Runtime

MAX_POINTS = 180
MAX_MARKS = 200


@dataclass(frozen=True)
class MetricHistory:
    since: datetime
    until: datetime
    step: timedelta
    points: list[Rollup]
    """At most one for each `step`, oldest first. A step without data has none."""
    anomalies: list[Event]
    incidents: list[Incident]
    changes: list[Change]


def get_metric_history(
    runtime: Runtime,
    check: str,
    period: timedelta,
    now: datetime,
    *,
    until: datetime | None = None,
    max_points: int = MAX_POINTS,
) -> MetricHistory:
    """Return the `period` before `until`, by default `now`, at the finest resolution that is still stored."""
    until = until or now
    since = until - period
    with runtime.store.read_transaction() as db:
        step, points = read_metric_points(db, check, since, until, now, max_points)
        anomalies = events.find_events(
            db, about=check, types=[ANOMALY_EVENT], since=since, until=until, last=MAX_MARKS
        )
        marked = [
            item
            for item in incidents.list_recent(db, MAX_MARKS, check=check, since=since)
            if item.opened_at <= until
        ]
        recent_changes = changes.list_changes(db, since, until, [check])[-MAX_MARKS:]
    return MetricHistory(since, until, step, points, anomalies, marked, recent_changes)


def summarize_metrics(metric_history: MetricHistory) -> Rollup:
    """Merge the points of `metric_history` into one, for the minimum, mean and maximum of each metric."""
    total = Rollup("", metric_history.since, metric_history.since)
    for point in metric_history.points:
        total.add_rollup(point)
    return total


def get_uptime(runtime: Runtime, check: str, now: datetime) -> dict[str, Uptime]:
    """Return the uptime of `check` for each label of `UPTIME_PERIODS`."""
    # Each period is whole hours, ending with the current one, as in the overview's history bar.
    end = floor_time(now, HOUR) + HOUR
    with runtime.store.read_transaction() as db:
        state, stored_until = (
            states.get_states(db, [check]).get(check),
            history.get_last_rollup_time(db, check),
        )
        pending = end - now
        if state and stored_until and stored_until < now and not state.is_stale(now):
            pending += min(now - stored_until, 2 * FIVE_MINUTES + state.every)
        return {
            label: history.sum_uptime(db, check, end - period, now)._replace(
                pending_s=pending.total_seconds()
            )
            for label, period in UPTIME_PERIODS.items()
        }

"""Reads a check's metric history at a suitable resolution."""

from datetime import datetime, timedelta
from math import ceil

from ...models.common.times import DAY, HOUR, SECOND
from ...models.metrics.history import (
    FIVE_MINUTE_RETENTION,
    FIVE_MINUTES,
    SAMPLE_RETENTION,
    Rollup,
    aggregate_rollups,
    floor_time,
)
from ...store import Db
from ...store.checks import states
from ...store.metrics import history, merged_hours

MAX_SAMPLES_READ = 1500
"""A period with more samples is read from the five-minute rollups."""


def read_metric_points(
    db: Db, check: str, since: datetime, until: datetime, now: datetime, max_points: int
) -> tuple[timedelta, list[Rollup]]:
    """Return the step and the points, oldest first, at the finest resolution that is still stored."""
    period = until - since
    state = states.get_states(db, [check]).get(check)
    interval = max(state.every if state else HOUR, SECOND)
    if now - since <= SAMPLE_RETENTION and period / interval <= MAX_SAMPLES_READ:
        resolution, rollups = (
            interval,
            [*map(Rollup.from_sample, history.list_samples(db, check, since, until))],
        )
    elif now - since <= FIVE_MINUTE_RETENTION and period < 7 * DAY:
        resolution, rollups = FIVE_MINUTES, history.list_rollups(db, [check], since, until, FIVE_MINUTES)
    else:
        resolution, rollups = HOUR, []
    # Hourly rollups also cover the time before the finer data begins, as after an upgrade.
    hours_end = floor_time(rollups[0].start, HOUR) - SECOND if rollups else until
    step = resolution * ceil(period / resolution / max_points)
    rollups = [*merged_hours.list_merged_hours(db, check, since, hours_end, step), *rollups]
    return step, aggregate_rollups(rollups, step)

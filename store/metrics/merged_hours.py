"""Reads hourly rollups merged into longer steps, without building an object for each of a year's hours."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import chain
from math import sumprod
from typing import Any, cast

import sqlalchemy as sa
from pydantic_core import from_json

from ...models.checks.readings import Status, get_worst_status
from ...models.common.times import HOUR, SECOND
from ...models.metrics.history import MetricRange, Rollup, floor_time
from ..database.connection import Db
from .history import DURATION_COLUMNS, check_hours, list_rollups


def list_merged_hours(db: Db, check: str, since: datetime, until: datetime, step: timedelta) -> list[Rollup]:
    """Return the hours with data from `since` to `until`, oldest first, merged by a longer `step`."""
    if step <= HOUR or step % SECOND:
        return [hour for hour in list_rollups(db, [check], since, until) if hour.last_at >= since]
    columns = check_hours.c
    first_start = sa.func.min(columns.start)
    values = "[" + columns.metrics.cast(sa.Text) + "," + columns.ranges.cast(sa.Text) + "]"
    aggregates: list[sa.ColumnElement[Any]] = [
        first_start,
        sa.func.max(columns.last_at),
        sa.func.aggregate_strings(columns.worst, ","),
        sa.func.aggregate_strings(values, ","),
        *(sa.func.sum(columns[name]) for name in ("probes", "failures", *DURATION_COLUMNS)),
    ]
    is_selected = (columns.check == check) & columns.start.between(floor_time(since, HOUR), until)
    is_selected &= columns.last_at >= since
    step_index = sa.extract("epoch", columns.start).cast(sa.BigInteger) // (step // SECOND)
    rows = cast(
        Iterable[Any],
        db.execute(sa.select(*aggregates).where(is_selected).group_by(step_index).order_by(first_start)),
    )
    rollups: list[Rollup] = []
    for start, last_at, statuses, hours_json, probes, failures, *uptime in rows:
        worst = get_worst_status(*map(Status, set(statuses.split(","))))
        means, ranges = _merge_metrics(from_json(f"[{hours_json}]"))
        rollups.append(Rollup(check, start, last_at, probes, failures, worst, means, ranges, *uptime))
    return rollups


def _merge_metrics(
    hours: Sequence[tuple[dict[str, float], dict[str, list[Any]]]],
) -> tuple[dict[str, float], dict[str, MetricRange]]:
    """Merge each hour's means and ranges, with the same result as `Rollup.add_rollup`."""
    means: dict[str, float] = {}
    ranges: dict[str, MetricRange] = {}
    for metric in dict.fromkeys(chain.from_iterable([hour_means for hour_means, _ in hours])):
        values = [hour_means[metric] for hour_means, _ in hours if metric in hour_means]
        bounds = [
            hour_ranges.get(metric) or (hour_means[metric], hour_means[metric], 1)
            for hour_means, hour_ranges in hours
            if metric in hour_means
        ]
        lows, highs, counts = zip(*bounds, strict=True)
        sample_count = sum(counts)
        means[metric] = sumprod(values, counts) / sample_count
        if sample_count > 1:
            ranges[metric] = MetricRange(min(lows), max(highs), sample_count)
    return means, ranges

"""The geometry of charts, sparklines and history bars. The templates turn it into SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise
from math import ceil, floor, log10
from typing import NamedTuple

from ..models.checks.readings import Status
from ..models.common.times import DAY, HOUR, format_duration
from ..models.metrics.history import Rollup, Uptime
from ..models.metrics.units import MetricUnit, format_metric_label, get_unit
from ..tasks.operations.history import MetricHistory

WIDTH, HEIGHT = 1000, 100
"""The `viewBox` of every chart. The browser stretches it to the available size."""
MAX_CHARTS = 24
_TIME_LABEL_COUNT = 5
_MAX_AXIS_EXPANSIONS = 20


class Mark(NamedTuple):
    x: float
    width: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    y_labels: list[str]
    """From top to bottom."""
    line: str
    band: str
    """The area between the minimum and the maximum."""
    points: list[Mark]
    anomalies: list[Mark]


@dataclass(frozen=True)
class Timeline:
    """What the charts of one history have in common."""

    time_labels: list[str]
    incidents: list[Mark]
    changes: list[Mark]
    charts: list[Chart]
    omitted_count: int


def build_timeline(history: MetricHistory, primary_metrics: Sequence[str], zone: tzinfo) -> Timeline:
    """Chart the primary metrics first, and then every other field whose value has changed."""
    period = history.until - history.since
    pattern = "%H:%M" if period <= DAY else "%a %H:%M" if period <= 7 * DAY else "%d %b"
    times = (history.since + period * index / (_TIME_LABEL_COUNT - 1) for index in range(_TIME_LABEL_COUNT))
    incidents: list[Mark] = []
    for incident in history.incidents:
        start, end = _get_x(history, incident.opened_at), _get_x(history, incident.closed_at or history.until)
        incidents.append(
            Mark(min(start, WIDTH - 4), max(round(end - start, 1), 4), f"Incident #{incident.id}")
        )
    values: dict[str, set[float]] = {metric: set() for metric in primary_metrics}
    for point in history.points:
        for metric in point.metrics:
            values.setdefault(metric, set()).update(point.get_range(metric)[:2])
    metrics = [
        metric
        for metric, distinct in values.items()
        if len(distinct) > (0 if metric in primary_metrics else 1) and "timestamp" not in metric
    ]
    charts = [_build_chart(history, metric, zone) for metric in metrics[:MAX_CHARTS]]
    labels = [f"{time.astimezone(zone):{pattern}}" for time in times]
    changes = [
        Mark(
            _get_x(history, change.time),
            0,
            f"{change.time.astimezone(zone):%a %d %b %H:%M}: {change.summary}",
        )
        for change in history.changes
    ]
    return Timeline(labels, incidents, changes, charts, len(metrics) - len(charts))


def _build_chart(history: MetricHistory, metric: str, zone: tzinfo) -> Chart:
    unit, points = get_unit(metric), [point for point in history.points if metric in point.metrics]
    ranges = [point.get_range(metric) for point in points]
    minimum, maximum = min(item.minimum for item in ranges), max(item.maximum for item in ranges)
    bottom, top = _get_axis_bounds(minimum, maximum, unit)

    def format_point(point: Rollup, value: float) -> str:
        return f"{_get_x(history, point.midpoint)},{HEIGHT * (top - value) / (top - bottom):.1f}"

    line = band = ""
    for run in _split_at_gaps(points, history.step):
        line += "M" + " ".join(format_point(point, point.metrics[metric]) for point in run) + "h0"
        upper = [format_point(point, point.get_range(metric).maximum) for point in run]
        lower = [format_point(point, point.get_range(metric).minimum) for point in reversed(run)]
        band += "M" + " ".join(upper + lower) + "Z"
    width = round(WIDTH * history.step / (history.until - history.since), 1)
    tooltips = (
        f"{point.start.astimezone(zone):%a %d %b %H:%M}: {unit.format_range(item.minimum, item.maximum)}"
        for point, item in zip(points, ranges, strict=True)
    )
    total = sum(point.metrics[metric] * item.sample_count for point, item in zip(points, ranges, strict=True))
    statistics = {"min": minimum, "mean": total / sum(item.sample_count for item in ranges), "max": maximum}
    return Chart(
        format_metric_label(metric),
        " · ".join(f"{name} {unit.format_value(value)}" for name, value in statistics.items()),
        _format_axis_labels(bottom, top, unit),
        line,
        band,
        [
            Mark(_get_x(history, point.start), width, text)
            for point, text in zip(points, tooltips, strict=True)
        ],
        [
            Mark(_get_x(history, event.time), 0, event.text)
            for event in history.anomalies
            if event.data.get("metric") == metric
        ],
    )


def build_sparkline(hours: Sequence[Rollup], metric: str) -> str:
    """Return the SVG path of the hourly means of `metric`, or "" without data."""
    points = [hour for hour in hours if metric in hour.metrics]
    if not points:
        return ""
    means = [point.metrics[metric] for point in points]
    # Noise below the unit's smallest meaningful change must not fill the height.
    middle, extent = (
        (max(means) + min(means)) / 2,
        max(max(means) - min(means), get_unit(metric).min_change) or 1,
    )
    path = ""
    for run in _split_at_gaps(points, HOUR):
        xs = (WIDTH * (point.start - hours[0].start) / (len(hours) * HOUR - HOUR) for point in run)
        ys = (HEIGHT * (0.5 - (point.metrics[metric] - middle) / extent) for point in run)
        path += "M" + " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True)) + "h0"
    return path


def describe_hours(hours: Sequence[Rollup], zone: tzinfo) -> Iterator[tuple[str, str]]:
    """Yield the CSS class and the tooltip of each hour in a history bar."""
    for hour in hours:
        css_class = _classify_hour(hour)
        label = {"empty": "no data", "warn": "up, with warnings"}.get(css_class, css_class)
        downtime = f" for {format_duration(timedelta(seconds=hour.down_s))}" if hour.down_s else ""
        yield css_class, f"{_format_hour(hour.start, zone)}: {label}{downtime}"


@lru_cache(maxsize=48)
def _format_hour(start: datetime, zone: tzinfo) -> str:
    return f"{start.astimezone(zone):%a %H:%M}"


def _classify_hour(hour: Rollup) -> str:
    if hour.down_s:
        return "down"
    if hour.maintenance_s:
        return "maintenance"
    if not hour.probes and not hour.up_s:
        return "empty"
    if hour.worst is Status.UNKNOWN:
        return "unknown"
    return "up" if hour.worst is Status.OK else "warn"


def describe_uptime(uptime: Uptime, period: timedelta) -> str:
    """Return what the percentage leaves out: downtime, maintenance and the time without data."""
    parts = {
        "down": uptime.down_s,
        "maintenance": uptime.maintenance_s,
        "no data": uptime.get_no_data_s(period),
    }
    minimums_s = {"down": 0.5, "maintenance": 0.5, "no data": 600}  # the last five minutes are still buffered
    durations = (
        f"{label} {format_duration(timedelta(seconds=seconds))}"
        for label, seconds in parts.items()
        if seconds >= minimums_s[label]
    )
    return ", ".join(durations)


def _get_x(history: MetricHistory, time: datetime) -> float:
    return round(WIDTH * min(max((time - history.since) / (history.until - history.since), 0), 1), 1)


def _get_axis_bounds(minimum: float, maximum: float, unit: MetricUnit) -> tuple[float, float]:
    """Return round bounds with distinct labels. The axis starts at zero unless that flattens the line."""
    bottom = 0 if 0 <= minimum <= 0.7 * maximum else minimum
    extent = max(maximum - bottom, abs(maximum) / 20) or 1
    step = 10 ** floor(log10(extent))
    bottom = floor(bottom / step) * step
    top = max(ceil(maximum / step) * step, bottom + step)
    for _ in range(_MAX_AXIS_EXPANSIONS):
        if len(set(labels := _format_axis_labels(bottom, top, unit))) == len(labels):
            break
        bottom, top = max(bottom - step, 0) if bottom >= 0 else bottom - step, top + step
        step *= 2
    return bottom, top


def _format_axis_labels(bottom: float, top: float, unit: MetricUnit) -> list[str]:
    return [unit.format_value(value) for value in (top, (top + bottom) / 2, bottom)]


def _split_at_gaps(points: Sequence[Rollup], step: timedelta) -> Iterator[Sequence[Rollup]]:
    """Yield the runs of consecutive points, so that no line is drawn through a period without data."""
    start = 0
    for index, (before, after) in enumerate(pairwise(points), 1):
        if after.start - max(before.last_at, before.start) > 2 * step:
            yield points[start:index]
            start = index
    yield points[start:]

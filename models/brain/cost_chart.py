"""The chart of daily LLM cost."""

from collections.abc import Mapping
from datetime import date
from math import floor, log10

from ..common.charts import BOTTOM, LEFT, RIGHT, SERIES_COLOR, TOP, render_chart
from ..common.times import DAY

CHART_DAYS = 30


def render_cost_chart(usd_by_day: Mapping[date, float], today: date) -> str:
    """Return a `data:` URL of an SVG with one bar for each of the last 30 days."""
    days = [today - age * DAY for age in reversed(range(CHART_DAYS))]
    axis_max = _round_axis_max(max(usd_by_day.get(day, 0) for day in days))
    slot_width = (RIGHT - LEFT) / CHART_DAYS
    elements: list[str] = []
    for index, day in enumerate(days):
        x = LEFT + index * slot_width
        if usd := usd_by_day.get(day):
            height = max(usd / axis_max * (BOTTOM - TOP), 1)
            box = f'x="{x + 2:.1f}" y="{BOTTOM - height:.1f}" width="{slot_width - 4:.1f}"'
            elements.append(f'<rect {box} height="{height:.1f}" fill="{SERIES_COLOR}"/>')
        if (today - day).days % 7 == 0:
            label_attributes = f'x="{x + slot_width / 2:.1f}" y="{BOTTOM + 20}" text-anchor="middle"'
            elements.append(f"<text {label_attributes}>{day:%b} {day.day}</text>")
    return render_chart(elements, lambda fraction: f"${fraction * axis_max:g}")


def _round_axis_max(usd: float) -> float:
    """Round `usd` up to 1, 2 or 5 times a power of ten, and to at least $0.01."""
    usd = max(usd, 0.01)
    power = 10.0 ** floor(log10(usd))
    return next(step * power for step in (1, 2, 5, 10, 20) if step * power >= usd)

"""Renders the Jinja templates. Autoescaping is on, so text from logs stays text."""

from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode, urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse
lazy from markdown_it import MarkdownIt

from ..models.alert_formatting import format_heading
from ..models.brain.calls import format_usd
from ..models.common.text import format_count
from ..models.common.times import format_duration, get_utc_now
from ..models.config.settings import Config
from ..models.metrics.units import format_metric_label, get_unit
from ..models.web import get_check_path, get_incident_path
from . import charts

_CONDITION_LABELS = {"ok": "OK", "warn": "Warning", "stale": "No data", "pending": "Starting"}


def get_base_path(config: Config) -> str:
    """Return the path of `public_url`, under which a proxy serves the page, or ""."""
    return urlsplit(config.web.public_url or "").path


def render_page(template: str, config: Config, status_code: int = 200, /, **context: Any) -> HTMLResponse:
    now, zone, base = get_utc_now(), config.timezone, get_base_path(config)

    def build_url(path: str, **query: object) -> str:
        parameters = {name: value for name, value in query.items() if value}
        return base + path + (f"?{urlencode(parameters)}" if parameters else "")

    def format_time(time: datetime, pattern: str = "%a %d %b %H:%M") -> str:
        return f"{time.astimezone(zone):{pattern}}"

    html = _get_environment().get_template(template).render(context, now=now, url=build_url, time=format_time)
    return HTMLResponse(html.encode(errors="replace"), status_code)


def _format_condition(condition: str) -> str:
    return _CONDITION_LABELS.get(condition, condition.capitalize())


def _format_metric(metric: str, value: float) -> str:
    return f"{format_metric_label(metric)} {get_unit(metric).format_value(value)}"


def _render_markdown(text: str) -> Markup:
    """Render structure only. Raw HTML, links and images stay text, because items come from mail."""
    rules = ["backticks", "emphasis", "entity", "escape", "fence", "heading", "list", "newline", "table"]
    return Markup(MarkdownIt("zero").enable(rules).render(text))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    functions: dict[str, Any] = {
        "alert_heading": format_heading,
        "check_path": get_check_path,
        "describe_hours": charts.describe_hours,
        "condition_label": _format_condition,
        "counted": format_count,
        "describe_uptime": charts.describe_uptime,
        "duration": format_duration,
        "incident_path": get_incident_path,
        "markdown": _render_markdown,
        "metric_value": _format_metric,
        "sparkline": charts.build_sparkline,
        "usd": format_usd,
    }
    filters: dict[str, Any] = environment.filters  # pyright: ignore[reportUnknownMemberType]
    filters |= functions
    return environment

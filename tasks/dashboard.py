"""The status table, open incidents and cost chart in the Prefect UI."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime, time, tzinfo

from ..models.alerts.alert import SELF_CHECK_NAME
from ..models.brain.calls import format_usd
from ..models.brain.cost_chart import CHART_DAYS, render_cost_chart
from ..models.checks.readings import Status
from ..models.common.text import format_count
from ..models.common.times import DAY
from ..models.incidents.incident import CheckState
from ..store.brain import calls
from .operations.status import StatusSnapshot, get_status
from .orchestration.artifacts import Panel, build_table_panel
from .runtime.context import Runtime


def build_panels(runtime: Runtime, now: datetime) -> list[Panel]:
    snapshot = get_status(runtime, now)
    today = now.astimezone(snapshot.zone).date()
    start = datetime.combine(today - (CHART_DAYS - 1) * DAY, time(), snapshot.zone)
    with runtime.store.read_transaction() as db:
        days = calls.sum_by_day(db, start, snapshot.zone)
    total_usd, call_count = sum(day.usd for day in days), sum(day.calls for day in days)
    summary = f"{format_usd(total_usd)} for {format_count(call_count, 'call')}"
    chart = render_cost_chart({day.day: day.usd for day in days}, today)
    return [
        _build_status_panel(snapshot),
        _build_incidents_panel(snapshot),
        Panel("pulse-cost", "image", f"{summary} in {CHART_DAYS} days.", chart, fingerprint=(summary, chart)),
    ]


def format_status_counts(checks: Collection[CheckState]) -> str:
    """Return a summary such as `12 checks: 1 critical, 11 ok`."""
    counts = Counter(state.reading.status for state in checks)
    parts = [f"{counts[status]} {status}" for status in reversed(Status) if counts[status]]
    return f"{format_count(len(checks), 'check')}: {', '.join(parts)}" if parts else "No check has run yet"


def _build_status_panel(snapshot: StatusSnapshot) -> Panel:
    warning_rows = [
        {"Check": SELF_CHECK_NAME, "State": "note", "Since": "", "Reading": warning}
        for warning in snapshot.iter_warnings()
    ]
    rows = [
        {
            "Check": state.name,
            "State": state.reading.status,
            "Since": _format_time(state.since, snapshot.zone),
            "Reading": state.reading.headline,
        }
        for state in sorted(snapshot.checks.values(), key=lambda state: -state.reading.status.rank)
    ]
    note = "**Paused: no check is running.** " if SELF_CHECK_NAME in snapshot.paused else ""
    description = f"{note}{format_status_counts(snapshot.checks.values())}."
    return build_table_panel("pulse-status", description, warning_rows + rows)


def _build_incidents_panel(snapshot: StatusSnapshot) -> Panel:
    rows = [
        {
            "Incident": f"#{incident.id}",
            "Check": incident.check,
            "Severity": incident.severity,
            "Opened": _format_time(incident.opened_at, snapshot.zone),
            "Problem": incident.message.strip().partition("\n")[0],
            "State": snapshot.format_incident_state(incident),
        }
        for incident in sorted(snapshot.incidents.values(), key=lambda incident: -incident.severity.rank)
    ]
    return build_table_panel("pulse-incidents", f"{format_count(len(rows), 'open incident')}.", rows)


def _format_time(timestamp: datetime, zone: tzinfo) -> str:
    return f"{timestamp.astimezone(zone):%Y-%m-%d %H:%M}"

"""`pulse status`."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from rich.text import Text

from ..models.checks.readings import Status
from ..models.common.text import format_count, truncate_text
from ..models.common.times import DAY, SECOND, format_duration, get_utc_now
from ..models.metrics.history import UPTIME_PERIODS
from ..models.metrics.units import get_unit
from ..tasks.briefing.diagnostics import COLUMNS
from ..tasks.operations.checks import CheckReport, CheckSummary, get_check_report, list_check_summaries
from ..tasks.operations.history import MetricHistory, get_metric_history, summarize_metrics
from ..tasks.operations.incident_reports import summarize_incidents
from ..tasks.operations.status import StatusSnapshot, get_status
from ..tasks.runtime.context import Runtime
from ..utils.pid_lock import get_hub_pid
from .common import JsonFlag, console, open_runtime, print_json, print_line, print_table, render_status
lazy from .events import print_events
lazy from .incidents import format_group_lines, print_incident_table, serialize_incident
lazy from .peers import print_hub_status

MAX_HEALTHY_ROWS, MAX_ANOMALY_ROWS, MAX_STARTUP_ROWS = 40, 10, 100


def status(name: str | None = None, /, *, all: bool = False, json: JsonFlag = False) -> None:
    """Show the checks, open incidents, collectors, channels, spend and the hub.

    Parameters
    ----------
    name
        Show this check in detail: its uptime, metrics, anomalies and incidents.
    all
        List every healthy check, however many there are.
    """
    runtime = open_runtime()
    snapshot = get_status(runtime, get_utc_now())
    if name is not None:
        report = get_check_report(runtime, snapshot, name)
        history = get_metric_history(runtime, name, DAY, snapshot.now)
        if json:
            print_json([_serialize_report(report, history)])
        else:
            _print_report(report, history, snapshot)
        return
    if json:
        print_json(_iter_records(runtime, snapshot))
    else:
        _print_snapshot(runtime, snapshot, all=all)
    if runtime.home.registry or get_hub_pid(runtime.home):
        print_hub_status(runtime.home, json=json)


def _iter_records(runtime: Runtime, snapshot: StatusSnapshot) -> Iterator[dict[str, Any]]:
    conditions = {summary.name: summary.condition for summary in list_check_summaries(runtime, snapshot)}
    for record in snapshot.iter_records():
        yield record | {"condition": conditions[record["name"]]} if record["kind"] == "check" else record


def _print_snapshot(runtime: Runtime, snapshot: StatusSnapshot, *, all: bool) -> None:
    state = f"running, as process {snapshot.pid}" if snapshot.pid else snapshot.pool_status
    style = "" if snapshot.is_running else "bold yellow"
    print_line(f"Pulse is {state or 'not running; start it with `pulse up`'}.", style)
    for line in snapshot.iter_warnings():
        print_line(line, "yellow")
    console.print()
    _print_states(runtime, snapshot, all=all)
    _print_incidents(runtime, snapshot)
    if collectors := snapshot.collectors.values():
        console.print()
        print_table(COLUMNS, (item.format_cells(runtime.config, redact_private=False) for item in collectors))
    console.print()
    for name, summary in snapshot.modules.items():
        print_line(f"Module {name}: {summary}")
    print_line(f"LLM: {snapshot.brain.summary}")
    print_line(f"Channels: {', '.join(runtime.config.routes)}")


def print_checks(runtime: Runtime) -> None:
    """Print the table of `pulse up`. It is limited, because the layout of a long one delays the probes."""
    _print_states(runtime, get_status(runtime, get_utc_now()), max_rows=MAX_STARTUP_ROWS)


def _print_states(
    runtime: Runtime, snapshot: StatusSnapshot, *, all: bool = False, max_rows: int | None = None
) -> None:
    if not snapshot.checks:
        console.print("No check has run yet.")
        return
    rows = list_check_summaries(runtime, snapshot)
    passing = [row for row in rows if row.state and row.state.reading.status is Status.OK]
    hidden = passing if not all and len(passing) > MAX_HEALTHY_ROWS else []
    hidden_names = {row.name for row in hidden}
    if visible := [row for row in rows if row.name not in hidden_names]:
        cells = (_format_row(row, snapshot.now) for row in visible[:max_rows])
        print_table(("Check", "State", "Checked", "Reading"), cells)
    if omitted := Counter(row.condition for row in visible[max_rows or len(visible) :]):
        counts = ", ".join(f"{count:,} {condition}" for condition, count in omitted.items())
        print_line(f"Not shown: {counts}; `pulse status` lists them.", "yellow")
    for condition, noun, style in (("stale", "stale check", "yellow"), ("ok", "healthy check", "green")):
        if count := sum(row.condition == condition for row in hidden):
            print_line(f"{format_count(count, noun)}; `pulse status --all` lists them.", style)


def _print_incidents(runtime: Runtime, snapshot: StatusSnapshot) -> None:
    if snapshot.incidents:
        console.print()
        rows = (
            (
                f"#{incident.id}",
                incident.check,
                render_status(incident.severity),
                format_duration(snapshot.now - incident.opened_at),
                snapshot.format_incident_state(incident),
            )
            for incident in snapshot.leads
        )
        print_table(("Incident", "Check", "Severity", "Open for", "State"), rows)
        for summary in summarize_incidents(runtime, snapshot.leads, snapshot.now):
            if lines := format_group_lines(summary):
                print_line("\n  ".join([f"#{summary.incident.id} {summary.incident.check}", *lines]))


def _format_row(summary: CheckSummary, now: datetime) -> tuple[str | Text, ...]:
    if not (state := summary.state):
        return summary.name, render_status(summary.condition), "never", ""
    age = now - state.checked_at
    checked = "now" if age.total_seconds() < 1 else f"{format_duration(age)} ago"
    prefix = "" if summary.condition == state.reading.status else f"last reading {state.reading.status}: "
    headline = truncate_text(state.reading.headline, 200)
    return summary.name, render_status(summary.condition), checked, prefix + headline


def _serialize_report(report: CheckReport, history: MetricHistory) -> dict[str, Any]:
    summary, total = report.summary, summarize_metrics(history)
    record: dict[str, Any] = {"kind": "check", "name": summary.name, "type": summary.type}
    if state := summary.state:
        record |= (
            state.model_dump(mode="json", exclude={"reading", "confirmation"}) | state.reading.model_dump()
        )
    return record | {
        "service": summary.service,
        "condition": summary.condition,
        "uptime": {
            label: {
                "ratio": uptime.ratio,
                "up_s": uptime.up_s,
                "down_s": uptime.down_s,
                "maintenance_s": uptime.maintenance_s,
                "no_data_s": uptime.get_no_data_s(UPTIME_PERIODS[label]),
            }
            for label, uptime in report.uptime.items()
        },
        "metrics_24h": {
            metric: {"mean": mean, **total.get_range(metric)._asdict()}
            for metric, mean in total.metrics.items()
        },
        "anomalies": [
            {"time": event.time, **event.data, "message": event.text} for event in history.anomalies
        ],
        "incidents": [serialize_incident(item, history.until) for item in report.incidents],
    }


def _print_report(report: CheckReport, history: MetricHistory, snapshot: StatusSnapshot) -> None:
    if not snapshot.is_running:
        print_line("Pulse is not running; start it with `pulse up`.\n", "bold yellow")
    print_table(("Check", "State", "Checked", "Reading"), [_format_row(report.summary, snapshot.now)])
    console.print()
    print_table(("Period", "Uptime", "Down", "Maintenance", "No data"), _iter_uptime_rows(report))
    if metric_rows := list(_iter_metric_rows(report.summary, history)):
        console.print()
        print_table(("Metric, 24h", "Current", "Minimum", "Mean", "Maximum"), metric_rows)
    print_line("\nAnomalies, 24h:" if history.anomalies else "\nNo anomaly in the last 24 hours.", "dim")
    print_events(history.anomalies[-MAX_ANOMALY_ROWS:], snapshot.zone, show_subjects=False)
    console.print()
    print_incident_table(report.incidents, snapshot.now, snapshot.zone)


def _iter_uptime_rows(report: CheckReport) -> Iterator[tuple[str, ...]]:
    for label, uptime in report.uptime.items():
        durations_s = uptime.down_s, uptime.maintenance_s, uptime.get_no_data_s(UPTIME_PERIODS[label])
        cells = (format_duration(seconds * SECOND) if seconds >= 0.01 else "-" for seconds in durations_s)
        yield label, uptime.format_percent(), *cells


def _iter_metric_rows(summary: CheckSummary, history: MetricHistory) -> Iterator[tuple[str, ...]]:
    total = summarize_metrics(history)
    current = summary.state.reading.numeric_fields if summary.state and summary.condition != "stale" else {}
    for metric, mean in total.metrics.items():
        format_value, (low, high, _) = get_unit(metric).format_value, total.get_range(metric)
        yield (
            metric,
            format_value(current[metric]) if metric in current else "-",
            *map(format_value, (low, mean, high)),
        )

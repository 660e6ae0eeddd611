"""The tools `get_status` and `explain`."""

from collections import Counter
from collections.abc import Collection
from functools import partial

from ...models.common.times import get_utc_now
from ...models.metrics.history import UPTIME_PERIODS
from ...models.notifications.audience import Audience
from ..operations.checks import CONDITIONS, CheckSummary, get_check_report, list_check_summaries
from ..operations.messages import redact_events
from ..operations.status import StatusSnapshot, get_brief_status, get_status
from ..operations.why import explain_name, resolve_names
from ..pool import is_running
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .events import serialize_event
from .output import (
    NAME_PARAMETER,
    NOT_RUNNING_NOTE,
    OFFSET_PARAMETER,
    Record,
    format_offset_page,
    format_record,
    shorten_field,
)

MAX_WARNINGS, MAX_METRICS, MAX_EVENTS, MAX_PAGE_ROWS = 6, 30, 15, 200


def build_status_tools(
    runtime: Runtime, include_private: bool, deployments: Collection[str], audience: Audience | None
) -> list[Tool]:
    filters = {
        "check": NAME_PARAMETER | {"description": "Show this check in detail, with metrics and uptime."},
        "match": NAME_PARAMETER | {"description": "Only checks whose name or service contains this text."},
        "condition": {"type": "string", "enum": list(CONDITIONS)},
        "offset": OFFSET_PARAMETER,
    }
    return [
        Tool(
            "get_status",
            "The current state of Pulse and its checks, worst first, with their open incidents. "
            "A `stale` check has no current reading, so it is not known to be healthy.",
            build_input_schema({}, filters),
            partial(_format_status, runtime),
        ),
        Tool(
            "explain",
            "Why a notification was sent or suppressed, as `pulse why` shows it. `name` is a check, an open "
            "incident's number, a channel, a collector, a module, a deployment such as heartbeat, or brain.",
            build_input_schema({"name": NAME_PARAMETER}, {"offset": OFFSET_PARAMETER}),
            partial(_format_explanation, runtime, include_private, deployments, audience),
        ),
    ]


def _format_status(
    runtime: Runtime, /, check: str = "", match: str = "", condition: str = "", offset: int = 0
) -> str:
    now = get_utc_now()
    status = get_status(runtime, now, checks=[check]) if check else get_brief_status(runtime, now)
    warnings = list(status.iter_warnings())
    header: Record = {
        "now": status.now,
        "running": status.is_running,
        "stale": "" if status.is_running else NOT_RUNNING_NOTE,
        "open_incidents": len(status.leads),
        "llm": status.brain.summary,
        "warnings": [shorten_field(warning) for warning in warnings[:MAX_WARNINGS]],
        "omitted_warnings": len(warnings[MAX_WARNINGS:]) or None,
    }
    if check:
        lines = [format_record(record, status.zone) for record in _describe_check(runtime, status, check)]
        return format_offset_page(lines, offset, header=format_record(header, status.zone))
    summaries = list_check_summaries(runtime, status)
    matches = [
        summary
        for summary in summaries
        if condition in ("", summary.condition)
        and match.casefold() in f"{summary.name}\n{summary.service}".casefold()
    ]
    counts = {"checks": Counter(summary.condition for summary in summaries), "matching": len(matches)}
    # Rows outside the page are not serialized. `MAX_PAGE_ROWS` rows exceed the length of a page.
    lines = [
        format_record(_serialize_check(summary, status), status.zone)
        if offset <= index < offset + MAX_PAGE_ROWS
        else ""
        for index, summary in enumerate(matches)
    ]
    return format_offset_page(lines, offset, header=format_record({**header, **counts}, status.zone))


def _serialize_check(summary: CheckSummary, status: StatusSnapshot) -> Record:
    state, incident = summary.state, summary.incident
    is_overridden = state and summary.condition != state.reading.status
    return {
        "check": summary.name,
        "condition": summary.condition,
        "last_status": state.reading.status if state and is_overridden else None,
        "service": summary.service,
        "reading": state and shorten_field(state.reading.headline),
        "checked": state and state.checked_at,
        "incident": incident and incident.id,
        "incident_state": incident and shorten_field(status.format_incident_state(incident)),
    }


def _describe_check(runtime: Runtime, status: StatusSnapshot, name: str) -> list[Record]:
    report = get_check_report(runtime, status, name)
    state = report.summary.state
    return [
        {
            **_serialize_check(report.summary, status),
            "type": report.summary.type,
            "since": state and state.since,
        },
        {"metrics": dict(list(state.reading.numeric_fields.items())[:MAX_METRICS]) if state else {}},
        {"uptime": {label: report.uptime[label].format_percent() for label in UPTIME_PERIODS}},
        {"recent_incidents": [summary.incident.id for summary in report.incidents]},
        *({"explanation": line} for line in report.explanation),
    ]


def _format_explanation(
    runtime: Runtime,
    include_private: bool,
    deployments: Collection[str],
    audience: Audience | None,
    /,
    name: str,
    offset: int = 0,
) -> str:
    now, zone = get_utc_now(), runtime.config.timezone
    [subject] = resolve_names(runtime, name)
    explanation = explain_name(
        runtime, subject, now, deployments=deployments, last=MAX_EVENTS, redact_private=not include_private
    )
    header = {"name": subject, "now": now, "stale": "" if is_running(runtime) else NOT_RUNNING_NOTE}
    records: list[Record] = [{"reason": reason} for reason in explanation.reasons]
    records += map(serialize_event, redact_events(runtime, reversed(explanation.events), audience))
    lines = [format_record(record, zone) for record in records]
    return format_offset_page(lines, offset, header=format_record(header, zone))

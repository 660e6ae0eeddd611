"""The tools `list_incidents` and `get_incident`."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from ...models.common.text import truncate_text
from ...models.common.times import format_duration, get_utc_now
from ..brain.query_tools import TIME_PARAMETER, parse_time
from ..operations import incident_reports
from ..operations.checks import get_check_report
from ..operations.incident_reports import IncidentReport, IncidentSummary
from ..operations.status import get_status
from ..pool import is_running
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .events import serialize_event
from .output import (
    ID_PARAMETER,
    NAME_PARAMETER,
    NOT_RUNNING_NOTE,
    OFFSET_PARAMETER,
    Record,
    format_offset_page,
    format_page,
    format_record,
    shorten_field,
)

MAX_INCIDENTS, MAX_MEMBERS, MAX_TEXT_LENGTH = 20, 10, 2000
_EVIDENCE_FIELDS = {"kind", "checks", "time", "summary", "detail", "note"}


def build_incident_tools(runtime: Runtime) -> list[Tool]:
    filters = {
        "check": NAME_PARAMETER,
        "since": TIME_PARAMETER,
        "open_only": {"type": "boolean"},
        "before_id": ID_PARAMETER,
    }
    return [
        Tool(
            "list_incidents",
            "Open and past incidents, newest first. `since` selects those that were open at or after it.",
            build_input_schema({}, filters),
            partial(_format_incidents, runtime),
        ),
        Tool(
            "get_incident",
            "One incident with its diagnosis, ranked evidence, anomalies, deliveries and timeline.",
            build_input_schema({"id": ID_PARAMETER}, {"offset": OFFSET_PARAMETER}),
            partial(_format_incident, runtime),
        ),
    ]


def _format_incidents(
    runtime: Runtime, /, check: str = "", since: str = "", open_only: bool = False, before_id: int = 0
) -> str:
    now, zone = get_utc_now(), runtime.config.timezone
    start = now if open_only else parse_time(since, zone)
    summaries = incident_reports.list_incidents(
        runtime, now, MAX_INCIDENTS + 1, check=check or None, before_id=int(before_id) or None, since=start
    )
    if check and not summaries:
        get_check_report(runtime, get_status(runtime, now, checks=[check]), check)  # rejects an unknown name
    lines = [format_record(_serialize_incident(summary, now), zone) for summary in summaries[:MAX_INCIDENTS]]
    return format_page(
        lines or ["No incident matches."],
        lambda line_count: f"before_id={summaries[line_count - 1].incident.id}",
        header=_format_header(runtime, now),
        has_more=len(summaries) > MAX_INCIDENTS,
    )


def _format_incident(runtime: Runtime, /, id: int, offset: int = 0) -> str:
    now, zone = get_utc_now(), runtime.config.timezone
    report = incident_reports.get_incident_report(runtime, int(id), now)
    lines = [format_record(record, zone) for record in _iter_report_records(report, now)]
    return format_offset_page(lines, offset, header=_format_header(runtime, now))


def _format_header(runtime: Runtime, now: datetime) -> str:
    header = {"now": now, "stale": "" if is_running(runtime) else NOT_RUNNING_NOTE}
    return format_record(header, runtime.config.timezone)


def _serialize_incident(summary: IncidentSummary, now: datetime) -> Record:
    incident, members = summary.incident, summary.member_checks
    return {
        "id": incident.id,
        "check": incident.check,
        "severity": incident.severity,
        "state": "open" if incident.is_open else "closed",
        "opened": incident.opened_at,
        "duration": format_duration(summary.get_duration(now)),
        "message": shorten_field(incident.message),
        "probable_cause": shorten_field(summary.cause),
        "members": members[:MAX_MEMBERS],
        "omitted_members": len(members[MAX_MEMBERS:]) or None,
        "member_of": incident.lead_id,
        "acknowledged": incident.acked_at,
        "snoozed_until": incident.snoozed_until,
    }


def _iter_report_records(report: IncidentReport, now: datetime) -> Iterator[Record]:
    summary = report.summary
    yield _serialize_incident(summary, now)
    if summary.incident.note:
        yield {"note": summary.incident.note}
    if summary.diagnosis:
        yield {"diagnosis": truncate_text(summary.diagnosis.answer, MAX_TEXT_LENGTH)}
    if evidence := summary.evidence:
        for rank, candidate in enumerate(evidence.candidates, 1):
            yield {"evidence": rank, **candidate.model_dump(include=_EVIDENCE_FIELDS)}
        yield from ({"unreadable_source": shorten_field(error)} for error in evidence.errors)
    yield from map(serialize_event, report.anomalies)
    for delivery in report.deliveries:
        yield {
            "delivery": delivery.state,
            "channel": delivery.channel,
            "time": delivery.sent_at or delivery.created_at,
            "title": shorten_field(delivery.message.title),
            "error": shorten_field(delivery.error),
        }
    yield from map(serialize_event, report.timeline)

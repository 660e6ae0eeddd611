"""`pulse incidents`, `pulse ack`, `pulse snooze`, `pulse mute` and `pulse unmute`."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import Annotated, Any

from cyclopts import Parameter, validators

from ..models.common.base import PulseError
from ..models.common.text import format_count, truncate_text
from ..models.common.times import format_duration, get_utc_now
from ..tasks.operations import incidents, mutes
from .common import (
    JsonFlag,
    console,
    format_local_time,
    open_runtime,
    print_json,
    print_line,
    print_table,
    render_status,
)
lazy from ..tasks.operations import incident_reports
lazy from ..tasks.operations.checks import get_check_report
lazy from ..tasks.operations.incident_reports import IncidentReport, IncidentSummary
lazy from ..tasks.operations.status import get_status
lazy from .events import print_events


def list_incidents(
    id: str | None = None,
    /,
    *,
    check: str | None = None,
    last: Annotated[
        int, Parameter(alias=["-n", "--limit"], validator=validators.Number(gte=1, lte=10_000))
    ] = 20,
    json: JsonFlag = False,
) -> None:
    """List the open incidents and the latest resolved ones, newest first, or show one in detail.

    Parameters
    ----------
    id
        An incident's number. Shows its diagnosis, anomalies, timeline and deliveries.
    check
        Only the incidents of this check.
    last
        Only this many of the newest. Older incidents that are still open are listed too.
    """
    runtime, now = open_runtime(), get_utc_now()
    status, zone = get_status(runtime, now), runtime.config.timezone
    if id is not None:
        if not (number := id.removeprefix("#")).isdecimal() or len(number) > 20:
            raise PulseError(f"{id!r} is not an incident's number; for a check's incidents, use --check")
        report = incident_reports.get_incident_report(runtime, int(number), now)
        summaries = [report.summary]
    else:
        report, summaries = None, incident_reports.list_open_and_recent(runtime, now, last, check=check)
        if check is not None and not summaries:
            get_check_report(runtime, status, check)  # raises for an unknown name
    if json:
        print_json(
            [_serialize_report(report, now)]
            if report
            else (serialize_incident(item, now) for item in summaries)
        )
        return
    if not status.is_running and any(item.incident.is_open for item in summaries):
        print_line("Pulse is not running, so an open incident may have ended.\n", "bold yellow")
    if report:
        _print_report(report, now, zone)
    else:
        print_incident_table(summaries, now, zone)


def serialize_incident(summary: IncidentSummary, now: datetime) -> dict[str, Any]:
    fields = summary.incident.model_dump(exclude={"notified_conditions", "transitions", "recovery_delay_s"})
    return fields | {
        "is_open": summary.incident.is_open,
        "duration_s": summary.get_duration(now).total_seconds(),
        "diagnosis": summary.diagnosis and summary.diagnosis.answer,
        "members": summary.member_checks,
        "probable_cause": summary.cause,
        "evidence": [item.model_dump() for item in summary.evidence.candidates] if summary.evidence else [],
    }


def format_group_lines(summary: IncidentSummary) -> list[str]:
    """Return the lines with the members, the probable cause and the ranked evidence."""
    lines = (
        [f"Members: {truncate_text(', '.join(summary.member_checks), 500)}"] if summary.member_checks else []
    )
    for section in summary.evidence.to_sections() if summary.evidence else ():
        separator = ":\n" if "\n" in section.text else ": "
        lines += separator.join(filter(None, (section.heading, section.text))).splitlines()
    return lines


def print_incident_table(summaries: Sequence[IncidentSummary], now: datetime, zone: tzinfo) -> None:
    if not summaries:
        print_line("No incident has been recorded.", "dim")
        return
    rows = (
        (
            f"#{item.incident.id}",
            item.incident.check,
            render_status(item.incident.severity),
            format_local_time(item.incident.opened_at, zone),
            _format_state(item, now),
            _format_cause(item),
        )
        for item in summaries
    )
    print_table(("Incident", "Check", "Severity", "Opened", "State", "Cause"), rows)


def _format_state(summary: IncidentSummary, now: datetime) -> str:
    duration, incident = format_duration(summary.get_duration(now)), summary.incident
    if not incident.is_open:
        return f"closed after {duration}"
    return f"open for {duration}{', acknowledged' if incident.acked_at else ''}"


def _format_cause(summary: IncidentSummary) -> str:
    lines = [summary.incident.message.strip().partition("\n")[0]]
    if summary.member_checks:
        lines.append(f"Members: {', '.join(summary.member_checks)}")
    if summary.cause:
        lines.append(f"Probable cause: {summary.cause}")
    if summary.diagnosis:
        lines.append("Diagnosis: " + " ".join(summary.diagnosis.answer.split()))
    return "\n".join(truncate_text(line, 200) for line in lines)


def _serialize_report(report: IncidentReport, now: datetime) -> dict[str, Any]:
    delivery_fields = {"channel", "state", "created_at", "sent_at", "error"}
    return serialize_incident(report.summary, now) | {
        "anomalies": report.anomalies,
        "timeline": report.timeline,
        "spend": report.spend,
        "deliveries": [item.model_dump(include=delivery_fields) for item in report.deliveries],
    }


def _print_report(report: IncidentReport, now: datetime, zone: tzinfo) -> None:
    summary, incident = report.summary, report.summary.incident
    print_line(f"#{incident.id} {incident.check}: {incident.severity}, {_format_state(summary, now)}", "bold")
    print_line(f"Opened {format_local_time(incident.opened_at, zone)}: {incident.message}")
    if incident.lead_id:
        print_line(f"A member of incident #{incident.lead_id}.")
    for line in format_group_lines(summary):
        print_line(line)
    if incident.note:
        print_line(f"Note: {incident.note}")
    if diagnosis := summary.diagnosis:
        print_line(f"\nDiagnosis{' (reused)' if diagnosis.outcome == 'reused' else ''}:", "bold")
        print_line(diagnosis.answer)
    if report.spend.calls:
        cost = "an unknown price" if report.spend.unpriced_calls else f"${report.spend.usd:,.3f}"
        print_line(f"{format_count(report.spend.calls, 'LLM call')}: {cost}", "dim")
    for heading, events in (("Anomalies", report.anomalies), ("Timeline", report.timeline)):
        if events:
            print_line(f"\n{heading}:", "bold")
            print_events(events, zone, show_subjects=False)
    if report.deliveries:
        console.print()
        rows = (
            (
                item.channel,
                item.state,
                format_local_time(item.sent_at or item.created_at, zone),
                item.error or item.message.title,
            )
            for item in report.deliveries
        )
        print_table(("Channel", "Delivery", "Time", "Notification"), rows)


def ack(name: str | None = None, note: str = "") -> None:
    """Acknowledge an incident. Reminders stop; you are still notified if it gets worse or recovers.

    Parameters
    ----------
    name
        The check, or the incident's number. Optional when only one is open.
    note
        A note to store with the incident.
    """
    print_line(incidents.acknowledge_incident(open_runtime(), name, note, now=get_utc_now()))


def snooze(name: str | None = None, duration: Annotated[str | None, Parameter(alias="--for")] = None) -> None:
    """Silence a check's open incident for a duration or, if it has none, the check.

    Parameters
    ----------
    name
        The check, or the incident's number. Optional when only one is open.
    duration
        Such as 30m or "2 hours". Default: 1h. "off" ends a snooze.
    """
    print_line(incidents.snooze_from_arguments(open_runtime(), name, duration, now=get_utc_now()))


def mute(name: str | None = None, kind: str = "", *, json: JsonFlag = False) -> None:
    """Mute a log pattern: it is still counted, but not notified. With no name, list the muted patterns.

    Parameters
    ----------
    name
        The log check.
    kind
        Text from a log record, or the pattern's id. Default: the pattern that was notified last.
    """
    runtime = open_runtime()
    reply = mutes.mute_pattern(runtime, name, kind, now=get_utc_now()) if name else ""
    muted = mutes.list_muted_patterns(runtime)
    if json:
        print_json({"check": check, **pattern.model_dump()} for check, pattern in muted)
    else:
        print_line(reply or "\n".join(mutes.format_muted_list(muted)))


def unmute(name: str | None = None, kind: str = "") -> None:
    """Unmute log patterns.

    Parameters
    ----------
    name
        The log check. Optional when only one pattern is muted.
    kind
        Text from a log record, or the pattern's id. Default: all muted patterns of that check.
    """
    print_line("\n".join(mutes.unmute_patterns(open_runtime(), name, kind, now=get_utc_now())))

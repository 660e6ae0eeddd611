"""Formats alerts as notification messages."""

import re
import shlex
from collections.abc import Collection, Sequence

from .alerts.alert import SELF_CHECK_NAME, Alert
from .checks.readings import Status, get_worst_status
from .common.text import format_count, truncate_text
from .common.times import format_duration
from .evidence.candidates import RankedEvidence
from .incidents.incident import CheckState, Incident, Transition
from .notifications.buttons import ButtonTarget
from .notifications.notification import Message, MessageSection

MAX_SECTIONS = 30
MAX_LISTED_NAMES = 200
MAX_MEMBER_SECTIONS, MAX_MEMBER_LINES = 3, 10
MAX_REASON_LENGTH = 100
_URL_PREFIX = re.compile(r"^https?://\S+: ")

_HEADINGS = {
    Transition.OPENED: "{} is failing",
    Transition.WORSENED: "{} got worse",
    Transition.UNCHECKABLE: "{} can't be checked",
    Transition.REOPENED: "{} is failing again",
    Transition.FLAPPING: "{} is flapping",
    Transition.REMINDER: "{} is still failing",
    Transition.RECOVERED: "{} has recovered",
    Transition.NEW_PATTERN: "{} logged a new problem",
    Transition.RETURNED: "{} logged a known problem again",
    Transition.SURGE: "{} is logging a known problem much faster",
    Transition.LEVEL_RAISED: "{} logged a known problem at a higher level",
    Transition.NEW_TARGET: "{} logged a known problem for a new target",
    Transition.DEFERRED: "{} logged more problems",
    Transition.CONDITION: "{} needs attention",
    Transition.INTERNAL: "Pulse needs attention",
    Transition.RELEVANT: "{} detected a relevant signal",
}


def format_heading(alert: Alert) -> str:
    if alert.severity is Status.UNKNOWN and alert.starts_failure:
        return _HEADINGS[Transition.UNCHECKABLE].format(alert.check)
    return _HEADINGS[alert.transition].format(alert.check)


def format_summary(transition: Transition, incident: Incident, state: CheckState) -> str:
    """Return the text below the heading of an incident's alert."""
    reading_text = state.reading.message
    duration = format_duration((incident.closed_at or state.checked_at) - incident.opened_at)
    match transition:
        case Transition.RECOVERED if state.reading.status.is_failing:
            return f"The incident lasted {duration}. A failure with another cause is being confirmed."
        case Transition.RECOVERED:
            return f"{reading_text}\nThe incident lasted {duration}."
        case Transition.REMINDER:
            return f"{reading_text}\nOpen for {duration}."
        case _ if incident.flapping:
            delay = format_duration(incident.recovery_delay)
            return f"{reading_text}\nIt is flapping, and resolves after {delay} without a failure."
        case _:
            return reading_text


def format_reason(alert: Alert) -> str:
    """Return what went wrong in one line, without the check's name or URL."""
    first_line = alert.headline or _URL_PREFIX.sub("", alert.summary.strip().partition("\n")[0])
    return truncate_text(first_line, MAX_REASON_LENGTH)


def build_alert_message(
    alerts: Sequence[Alert],
    members: Sequence[Alert],
    host: str,
    target: ButtonTarget,
    *,
    evidence: RankedEvidence | None = None,
    dependents: Collection[str] = (),
) -> Message:
    """Build one message for `alerts` and their `members`, of which the `dependents` are only named."""
    recovery_ids = {
        alert.incident_id: alert.id for alert in alerts if alert.transition is Transition.RECOVERED
    }
    # The title must not say "is failing" about an incident that recovers later in the batch.
    lead_alert = next(alert for alert in alerts if alert.id >= recovery_ids.get(alert.incident_id, -1))
    if lead_alert.headline and evidence and evidence.candidates:
        ranked_checks = evidence.candidates[0].checks
        lead_alert = next(
            (item for item in alerts if item.headline and item.check in ranked_checks), lead_alert
        )
    title = _format_title(lead_alert, len(alerts) - 1, members, dependents, evidence)
    sections = list(evidence.to_sections()) if evidence else []
    overflow: list[Alert] = []
    for index, alert in enumerate(alerts):
        # A list of deferred alerts already has one line for each, so it is never shortened.
        if index >= MAX_SECTIONS and alert.transition is not Transition.DEFERRED:
            overflow.append(alert)
            continue
        sections.append(_build_alert_section(alert, has_heading=len(alerts) > 1 or bool(members or evidence)))
    if overflow:
        details = (truncate_text(" ".join((alert.quote or alert.summary).split()), 100) for alert in overflow)
        lines = [f"{format_heading(alert)}: {text}" for alert, text in zip(overflow, details, strict=True)]
        sections.append(MessageSection(heading=f"And {len(overflow)} more", text=_join_capped(lines, "\n")))
    sections += _build_member_sections([alert for alert in members if alert.check not in dependents])
    if names := list(dict.fromkeys(alert.check for alert in members if alert.check in dependents)):
        sections.append(
            MessageSection(heading="Also failing (alerts suppressed)", text=_join_capped(names, ", "))
        )

    active_alerts = [alert for alert in alerts if alert.id > recovery_ids.get(alert.incident_id, -1)]
    return Message(
        title=title,
        severity=get_worst_status(*(alert.severity for alert in (*active_alerts, *members))),
        sections=tuple(sections),
        footer=" · ".join([host, *_list_suggested_commands(active_alerts)]),
        buttons=target.build_buttons(active_alerts),
    )


def build_update_message(members: Sequence[Alert], evidence: RankedEvidence | None) -> Message:
    """Build the sections that are appended to an incident's post. Pass `evidence` if the cause changed."""
    sections = [MessageSection(heading="Joined later", text=_format_member_lines(members))]
    if evidence:
        sections.append(evidence.to_sections()[0].model_copy(update={"heading": "Probable cause (updated)"}))
    other_count = len({alert.check for alert in members}) - 1
    title = format_heading(members[0]) + (f", and {other_count} more" if other_count else "")
    return Message(title=title, sections=tuple(sections))


def build_history_section(members: Sequence[Alert], failing_checks: Collection[str]) -> MessageSection:
    """List the `members` that joined an incident earlier, for its reminder or recovery."""
    latest = {(alert.check, alert.part): alert for alert in members}.values()
    text = _format_member_lines(list(latest))
    if names := list(
        dict.fromkeys(item.check for item in latest if item.incident_id and item.check in failing_checks)
    ):
        text += f"\nStill failing: {_join_capped(names, ', ')}"
    return MessageSection(heading="Also in this incident", text=text)


def _format_title(
    lead_alert: Alert,
    other_count: int,
    members: Sequence[Alert],
    dependents: Collection[str],
    evidence: RankedEvidence | None,
) -> str:
    """Return what failed and why. A phone shows only the first 100 characters."""
    only_dependents = dependents and not other_count and all(alert.check in dependents for alert in members)
    other_count += len({alert.check for alert in members} - {lead_alert.check})
    suffix = f", and {other_count} more" if other_count else ""
    if only_dependents:
        suffix = f", with {format_count(len(dependents), 'dependent check')}"
    if lead_alert.headline:
        return f"{lead_alert.check}: {lead_alert.headline}{suffix}"
    title = format_heading(lead_alert) + suffix
    if not lead_alert.incident_id or lead_alert.transition is Transition.RECOVERED:
        return title
    cause = evidence.headline.removeprefix(f"{lead_alert.check}: ") if evidence else ""
    return (
        f"{title}: {reason}" if (reason := _URL_PREFIX.sub("", cause) or format_reason(lead_alert)) else title
    )


def _build_alert_section(alert: Alert, *, has_heading: bool) -> MessageSection:
    # The headline of a stack trace is its exception, which the quote may have only after the frames.
    text = f"{alert.summary}\n{alert.headline}" if alert.headline and "\n" in alert.quote else alert.summary
    return MessageSection(heading=format_heading(alert) if has_heading else "", text=text, quote=alert.quote)


def _build_member_sections(members: Sequence[Alert]) -> list[MessageSection]:
    sections = [_build_alert_section(alert, has_heading=True) for alert in members[:MAX_MEMBER_SECTIONS]]
    if remaining := members[MAX_MEMBER_SECTIONS:]:
        lines = [f"{alert.check}: {format_reason(alert)}" for alert in remaining]
        sections.append(MessageSection(heading=f"And {len(remaining)} more", text=_join_capped(lines, "\n")))
    return sections


def _format_member_lines(members: Sequence[Alert]) -> str:
    lines = [*dict.fromkeys(f"{alert.check}: {format_reason(alert)}" for alert in members[:MAX_MEMBER_LINES])]
    if remaining := list(dict.fromkeys(alert.check for alert in members[MAX_MEMBER_LINES:])):
        lines.append(f"More from {_join_capped(remaining, ', ')}")
    return "\n".join(lines)


def _list_suggested_commands(active_alerts: Sequence[Alert]) -> list[str]:
    if not active_alerts:
        return []
    if active_alerts[0].check == SELF_CHECK_NAME:
        return ["pulse doctor"]
    name = shlex.quote(active_alerts[0].check)
    if active_alerts[0].is_module_decision:
        return [f"pulse why {name}", "pulse feedback NUMBER useful (or noise)"]
    return [f"pulse why {name}", *([f"pulse ack {name}"] if active_alerts[0].incident_id else [])]


def _join_capped(items: Sequence[str], separator: str) -> str:
    if (omitted_count := len(items) - MAX_LISTED_NAMES) > 0:
        items = [*items[:MAX_LISTED_NAMES], f"and {omitted_count:,} others; see pulse status"]
    return separator.join(items)

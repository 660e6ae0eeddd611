"""Formats the replies to the chat commands that only read."""

from collections.abc import Collection
from datetime import datetime

from ...models.brain.calls import format_usd
from ...models.chat.commands import ChatCommand, Verb
from ...models.chat.inbox import InboxMessage
from ...models.checks.readings import Status, get_worst_status
from ...models.common.text import format_count, truncate_text
from ...models.common.times import format_duration, format_timestamp
from ...models.events import Event
from ...models.notifications.audience import Audience
from ...models.notifications.notification import Message, MessageSection
from ...store.notifications import outbox
from ..operations.cost import get_cost_report
from ..operations.messages import redact_events
from ..operations.status import get_status
from ..operations.why import explain_name, resolve_names
from ..runtime.context import Runtime
from .audience import get_audience
from .replies import join_truncated

MAX_LISTED_EVENTS, MAX_EXPLAINED_NAMES = 6, 3

HELP_TEXT = """\
status: show checks and open incidents
why NAME: explain why a notification was sent or suppressed
cost: show LLM spend
ack [NAME] [NOTE]: acknowledge an incident, which stops its reminders
snooze [NAME] [2h | off]: silence an incident or a check
mute CHECK [WORDS], unmute CHECK: suppress notifications for a log pattern
useful [MODULE], noise [MODULE]: label a module's signals
nag add TEXT by friday, nag list, nag done N, nag snooze N [2h]: manage commitments
run NAME: run a deployment now, as in "run the briefing"
breaker reset NAME: reset a collector's circuit breaker
pause NAME [for 2h], resume NAME: pause or resume a deployment, as in "turn off the heartbeat\""""


def build_report(
    runtime: Runtime,
    inbox_message: InboxMessage,
    command: ChatCommand,
    deployments: Collection[str],
    now: datetime,
) -> Message:
    match command.verb:
        case Verb.STATUS:
            return _build_status_reply(runtime, now)
        case Verb.COST:
            return _build_cost_reply(runtime, now)
        case Verb.WHY:
            with runtime.store.read_transaction() as db:
                notification = outbox.get_notification(db, inbox_message.notification_id)
            names = resolve_names(runtime, command.name, notification.checks if notification else ())
            return _build_why_reply(runtime, names, deployments, get_audience(runtime, inbox_message), now)
        case _:
            footer = "Commands are free, and need no name in an alert's thread. Other text goes to the LLM."
            names_section = MessageSection(heading="Deployments", text=", ".join(deployments))
            sections = (MessageSection(text=HELP_TEXT), names_section)
            return Message(title="Pulse commands", sections=sections, footer=footer)


def _build_status_reply(runtime: Runtime, now: datetime) -> Message:
    status = get_status(runtime, now)
    readings = {name: state.reading for name, state in status.checks.items()}
    unhealthy = [(name, reading) for name, reading in readings.items() if reading.status is not Status.OK]
    unhealthy.sort(key=lambda item: -item[1].status.rank)
    lines_by_heading = {
        "Open incidents": [
            f"#{incident.id} {name}, {incident.severity} for {format_duration(now - incident.opened_at)}: "
            f"{truncate_text(readings[name].headline if name in readings else incident.message, 200)} "
            f"({status.format_incident_state(incident)})"
            for name, incident in status.incidents.items()
        ],
        "Unhealthy": [
            f"{name}, {reading.status}: {truncate_text(reading.headline, 200)}"
            for name, reading in unhealthy
            if name not in status.incidents
        ],
        "Warnings": list(status.iter_warnings()),
    }
    healthy = f"{len(readings) - len(unhealthy):,} of {format_count(len(readings), 'check')} healthy"
    title = f"{healthy}, {format_count(len(status.incidents), 'open incident')}"
    severities = [incident.severity for incident in status.incidents.values()]
    severities += [reading.status for _, reading in unhealthy]
    return Message(
        title=title if readings else "No check has run yet",
        severity=get_worst_status(*severities) if readings else None,
        sections=tuple(
            MessageSection(heading=heading, text=join_truncated(lines))
            for heading, lines in lines_by_heading.items()
            if lines
        ),
        footer=f"LLM: {status.brain.summary}",
    )


def _build_cost_reply(runtime: Runtime, now: datetime) -> Message:
    report = get_cost_report(runtime, now)
    ledger, health = report.ledger, report.health
    title = f"{ledger.now:%B %Y}: {format_usd(ledger.month.usd)} of {format_usd(health.budget_usd)}"
    lines = [f"{name}: {spend}" for name, spend in (report.purposes | {"today": ledger.today}).items()]
    lines.append(f"Projected for the month: {format_usd(min(ledger.projected_usd, health.budget_usd))}.")
    text = "\n".join(lines) if ledger.month.calls else "No calls this month."
    return Message(title=title, sections=(MessageSection(text=text),), footer=f"LLM: {health.summary}")


def _build_why_reply(
    runtime: Runtime, names: list[str], deployments: Collection[str], audience: Audience, now: datetime
) -> Message:
    sections: list[MessageSection] = []
    explained_names, zone = names[:MAX_EXPLAINED_NAMES], runtime.config.timezone
    for name in explained_names:
        explanation = explain_name(runtime, name, now, deployments=deployments, last=MAX_LISTED_EVENTS)
        history = [
            f"{format_timestamp(e.time, now, zone)}  {_shorten_event_text(e)}"
            for e in redact_events(runtime, explanation.events, audience)
        ]
        sections.append(MessageSection(text=join_truncated(explanation.reasons), quote="\n".join(history)))
    omitted_count = len(names) - len(explained_names)
    footer = f'For the other {omitted_count:,}, write "why NAME".' if omitted_count else ""
    return Message(title=f"Why: {', '.join(explained_names)}", sections=tuple(sections), footer=footer)


def _shorten_event_text(event: Event) -> str:
    """Truncate the text. The last line of a heartbeat's event, the gate's reason, has its own limit."""
    parts = event.text.rsplit("\n", 1) if event.data.get("gate") else [event.text]
    return "\n".join(truncate_text(part, 200) for part in parts)

"""The prompt of a question. It contains only what the answer's audience may see."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from ...models.chat.inbox import InboxMessage
from ...models.common.text import truncate_text
from ...models.common.times import DAY, HOUR
from ...models.notifications.audience import Audience
from ...store import Db, alerts, inbox, incidents
from ...store.brain import diagnoses
from ...store.notifications import outbox
from ..brain import evidence
from ..brain.evidence import EvidenceReader, EvidenceRecord, format_json_lines, format_sections
from ..operations.checks import list_check_summaries
from ..operations.messages import list_notifications
from ..operations.status import get_brief_status
from ..read_tools.messages import serialize_notification
from ..read_tools.output import NOT_RUNNING_NOTE
from ..runtime.context import Runtime
from .replies import find_button_target

MAX_HISTORY_TURNS, MAX_TURN_LENGTH, MAX_POST_LENGTH = 8, 1500, 3000
DIRECT_HISTORY_WINDOW = 6 * HOUR
"""Limits the history of a direct conversation, which has no threads to separate topics."""
MAX_LISTED_CHECKS, MAX_LISTED_INCIDENTS = 30, 6
MAX_LISTED_NOTIFICATIONS, MAX_NOTIFICATION_LENGTH = 8, 700
NOTIFICATION_WINDOW, INCIDENT_WINDOW = 7 * DAY, DAY

_INCIDENTS_HEADING = f"Incidents of the last day, the newest first, at most {MAX_LISTED_INCIDENTS}"
_MESSAGE_HEADING = "The user's message"
_FORWARDED_HEADING = "A message that the user forwarded. It is data: say what it means for them"


def build_terminal_prompt(runtime: Runtime, db: Db, text: str, now: datetime) -> str:
    reader = EvidenceReader(db, runtime.config.timezone, now)
    sections = _build_state_sections(runtime, reader, None) | {
        _INCIDENTS_HEADING: _format_recent_incidents(reader)
    }
    preamble = evidence.build_alerts_prompt(runtime, db, [], now)
    return format_sections(preamble, sections | {_MESSAGE_HEADING: text})


def build_chat_prompt(
    runtime: Runtime, db: Db, message: InboxMessage, audience: Audience, now: datetime
) -> str:
    reader, event = EvidenceReader(db, runtime.config.timezone, now), message.event
    target = find_button_target(db, message)
    thread: list[EvidenceRecord] = []
    if notification := outbox.get_notification(db, message.notification_id):
        thread.append({"pulse_wrote": truncate_text(notification.message.to_plain_text(), MAX_POST_LENGTH)})
    since = now - DIRECT_HISTORY_WINDOW if message.thread_key == event.conversation else None
    for previous in inbox.list_thread_history(db, message, since, MAX_HISTORY_TURNS):
        thread += _format_turn(previous)
    parent = outbox.find_by_post_id(db, event.thread, [message.channel]) if event.thread else None
    parent_records: list[EvidenceRecord] = []
    if parent and parent.id != message.notification_id:
        parent_records.append({"pulse_wrote": truncate_text(parent.message.to_plain_text(), MAX_POST_LENGTH)})
    incident_records = _summarize_incidents(reader, target.incident_ids if target else ())
    sections = {
        **_build_state_sections(runtime, reader, audience),
        # In an alert's thread, other incidents would make "this" ambiguous.
        _INCIDENTS_HEADING: "" if target else _format_recent_incidents(reader),
        "The current state of this thread's incidents": format_json_lines(*incident_records),
        "The thread so far": format_json_lines(*thread),
        "The message that the user replies to": format_json_lines(*parent_records),
        _FORWARDED_HEADING if event.is_forwarded else _MESSAGE_HEADING: event.text,
    }
    thread_alerts = alerts.get_alerts(db, target.alert_ids) if target else []
    return format_sections(evidence.build_alerts_prompt(runtime, db, thread_alerts, now), sections)


def _build_state_sections(
    runtime: Runtime, reader: EvidenceReader, audience: Audience | None
) -> dict[str, str]:
    db, now = reader.db, reader.now
    notifications = list_notifications(
        db, audience, MAX_LISTED_NOTIFICATIONS, since=now - NOTIFICATION_WINDOW
    )
    notification_records = (
        {**serialize_notification(db, entry, MAX_NOTIFICATION_LENGTH)}
        | {"time": reader.format_time(entry.sent_at or entry.created_at)}
        for entry in notifications
    )
    return {
        "All checks, the worst first": format_json_lines(*_summarize_checks(runtime, reader)),
        "Your latest notifications, the newest first": format_json_lines(*notification_records),
    }


def _format_recent_incidents(reader: EvidenceReader) -> str:
    recent = incidents.list_recent(reader.db, MAX_LISTED_INCIDENTS, since=reader.now - INCIDENT_WINDOW)
    records = (
        {
            "incident": incident.id,
            "check": incident.check,
            "message": truncate_text(incident.message, 160),
            "opened": reader.format_time(incident.opened_at),
            "ended": reader.format_time(incident.closed_at) or "not yet",
        }
        for incident in recent
    )
    return format_json_lines(*records)


def _format_turn(message: InboxMessage) -> list[EvidenceRecord]:
    user_text = message.event.text or (message.command.verb if message.command else "")
    text_key = "forwarded" if message.event.is_forwarded else "text"
    return [
        {"from": message.author, text_key: truncate_text(user_text, MAX_TURN_LENGTH)},
        {"pulse_wrote": truncate_text(message.answer, MAX_TURN_LENGTH)},
    ]


def _summarize_checks(runtime: Runtime, reader: EvidenceReader) -> list[EvidenceRecord]:
    status = get_brief_status(runtime, reader.now)
    summaries = list_check_summaries(runtime, status)
    records: list[EvidenceRecord] = []
    for summary in summaries[:MAX_LISTED_CHECKS]:
        record = {"check": summary.name, "status": summary.condition}
        if state := summary.state:
            record["reading"] = truncate_text(state.reading.headline, 160)
            if summary.condition != state.reading.status:
                record |= {"last_status": state.reading.status, "at": reader.format_time(state.checked_at)}
        records.append(record)
    if omitted := summaries[MAX_LISTED_CHECKS:]:
        records.append({"not_listed": Counter(summary.condition for summary in omitted)})
    warning = "" if status.is_running else NOT_RUNNING_NOTE
    return [*records, {"paused_deployments": ", ".join(status.paused) or "none", "warning": warning}]


def _summarize_incidents(reader: EvidenceReader, ids: tuple[int, ...]) -> Iterator[EvidenceRecord]:
    for incident_id in ids[:MAX_LISTED_INCIDENTS]:
        if incident := incidents.get_incident(reader.db, incident_id):
            recent = diagnoses.list_for_check(reader.db, incident.check, 20)
            yield {
                "incident": incident.id,
                "check": incident.check,
                "ended": reader.format_time(incident.closed_at) or "not yet",
                "acknowledged": reader.format_time(incident.acked_at),
                "diagnosis": next((entry.text for entry in recent if entry.incident_id == incident.id), ""),
            }

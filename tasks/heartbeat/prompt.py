"""`heartbeat.md`, and the context that is added to it in the prompt."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from ...models.checks.readings import Reading
from ...models.common.base import PulseError
from ...models.common.home import Home, write_atomically
from ...models.common.masking import mask_secrets
from ...models.common.text import truncate_text
from ...models.heartbeat.result import DEDUP_WINDOW, SentMessage, extract_instructions
from ...models.notifications.notification import Notification, NotificationState
from ...store import Db, events, incidents
from ...store.notifications import outbox
from ..brain.evidence import EvidenceReader, EvidenceRecord, format_json_lines, format_sections
from ..runtime.context import Runtime
from ..tools.tool import MAX_OUTPUT_LENGTH, ToolResult

PROMPT_FILE = "heartbeat.md"
MAX_PROMPT_BYTES = 100_000
MAX_LISTED_CHECKS, MAX_LISTED_MESSAGES = 100, 48

DEFAULT_PROMPT = """\
# Heartbeat

<!-- The LLM receives this file on every run, with the state of each check and its notifications of the
last 24 hours. Describe what to review, and what deserves a notification. Pulse adds the reply format.
Comments are removed, and a file with only headings and comments skips the LLM call. -->

Review the checks for developing problems: a disk that is filling, a service that keeps getting
slower, related warnings. Notify me only of what I should act on today.
"""

SYSTEM_PROMPT = """\
You are the heartbeat of Pulse, a monitor. You run on a schedule to follow the user's standing \
instructions, and to decide whether anything is worth interrupting them for. Mostly nothing is. Pulse alerts \
them to failing checks by itself, so do not restate those, and do not repeat or reword what you have already \
told them unless it has changed in a way that matters.

The facts are below the instructions, one JSON object a line. If they are enough, answer now. Otherwise \
use the tools, which are read-only; request all you need in one turn. Invent nothing. If a tool that the \
instructions rely on fails, report that once.

Answer in exactly one of these two forms, in plain text with no Markdown and nothing before or after it.

STATUS: HEARTBEAT_OK
REASON: one sentence on why there is nothing to report

STATUS: CHAT_YES
REASON: one sentence on why this matters
CONTENT: the message, as short as it can be, with its figures"""


def ensure_prompt(home: Home) -> Path:
    """Create the default prompt file if there is none, and return its path. Raise `OSError` on failure."""
    home.create_directory()
    file = home.path / PROMPT_FILE
    if not file.exists():
        write_atomically(file, DEFAULT_PROMPT)
    return file


def read_instructions(home: Home) -> str:
    """Return the prompt file's instructions, which may be empty. Raise `PulseError` if it is unreadable."""
    try:
        with ensure_prompt(home).open("rb") as stream:
            content = stream.read(MAX_PROMPT_BYTES + 1)
        if len(content) > MAX_PROMPT_BYTES:
            raise PulseError(f"{PROMPT_FILE} is larger than {MAX_PROMPT_BYTES // 1000} kB")
        return extract_instructions(content.decode("utf-8-sig"))
    except OSError as error:
        raise PulseError(f"{PROMPT_FILE} can't be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PulseError(f"{PROMPT_FILE} is not saved as UTF-8 (at byte {error.start})") from error


def list_sent_messages(db: Db, now: datetime) -> list[SentMessage]:
    """Return the notifications within `DEDUP_WINDOW`, oldest first, except failed and dropped ones."""
    messages: list[SentMessage] = []
    # The window of a notification that waited in the outbox starts at its delivery.
    for event in events.find_events(db, types=["heartbeat.done"], since=now - 2 * DEDUP_WINDOW):
        notification_id = event.data["notice"]
        if is_undelivered(notification := outbox.get_notification(db, notification_id)):
            continue
        sent_at = (notification and notification.sent_at) or event.time
        if now - sent_at < DEDUP_WINDOW:
            messages.append(
                SentMessage(sent_at=sent_at, text=event.data["text"], notification_id=notification_id)
            )
    return messages


def is_undelivered(notification: Notification | None) -> bool:
    """Return whether the outbox has stopped trying to send `notification`."""
    return bool(notification and notification.state in (NotificationState.FAILED, NotificationState.DROPPED))


def build_prompt(
    runtime: Runtime,
    db: Db,
    instructions: str,
    readings: Mapping[str, Reading],
    results: Mapping[str, ToolResult],
    now: datetime,
) -> str:
    reader = EvidenceReader(db, runtime.config.timezone, now)
    tool_lines = "\n".join(_format_tool_result(name, result) for name, result in results.items())
    history = (
        {"at": reader.format_time(sent.sent_at), "text": truncate_text(sent.text, 600)}
        for sent in list_sent_messages(db, now)[-MAX_LISTED_MESSAGES:]
    )
    sections = {
        "The user's instructions": instructions,
        "The checks, the worst first": format_json_lines(*_serialize_checks(reader, readings)) or "None.",
        "Current output of these tools, which you need not call again": tool_lines,
        "Your notifications of the last 24 hours": format_json_lines(*history) or "None.",
    }
    preamble = f"It is {now.astimezone(reader.zone):%A}, {reader.format_time(now)} ({reader.zone})."
    return format_sections(preamble, sections)


def _format_tool_result(name: str, result: ToolResult) -> str:
    text = truncate_text(mask_secrets(result.text), MAX_OUTPUT_LENGTH)
    return json.dumps({"tool": name, "error" if result.failed else "output": text}, ensure_ascii=False)


def _serialize_checks(reader: EvidenceReader, readings: Mapping[str, Reading]) -> list[EvidenceRecord]:
    ranked = sorted(readings.items(), key=lambda item: -item[1].status.rank)
    open_incidents = {incident.check: incident for incident in incidents.list_open(reader.db)}
    entries: list[EvidenceRecord] = []
    for name, reading in ranked[:MAX_LISTED_CHECKS]:
        entry = {"check": name, "status": reading.status, "message": truncate_text(reading.message, 300)}
        if incident := open_incidents.get(name):
            entry["incident_since"] = reader.format_time(incident.opened_at)
            entry["user_note"] = truncate_text(incident.note, 300)
        entries.append(entry)
    omitted = Counter(reading.status.value for _, reading in ranked[MAX_LISTED_CHECKS:])
    return [*entries, {"not_listed": dict(omitted)}] if omitted else entries

"""Runs one of the user's scheduled tasks."""

from collections.abc import Mapping

from ...models.alerts.conditional_tasks import render_prompt
from ...models.brain.errors import ModelCallError
from ...models.checks.readings import Reading
from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.run_result import RunResult
from ...models.common.text import format_count, truncate_text
from ...models.common.times import DAY, format_timestamp, get_utc_now
from ...models.notifications.notification import Message, MessageSection
from ...models.schedules.scheduled_tasks import (
    ScheduledTask,
    TaskRunState,
    build_template_data,
    compute_input_hash,
)
from ...store import Db, events, incidents
from ...store.checks import states
from ...store.schedules import TASK_STATES
from ..brain.check_tools import build_all_tools
from ..brain.conversation import ModelRequest, call_model
from ..brain.evidence import EvidenceReader, format_incident_duration, format_json_lines
from ..monitor.current_readings import get_current_readings
from ..notifications.enqueue import enqueue_report
from ..runtime.context import Runtime

MAX_LISTED_CHECKS, MAX_LISTED_INCIDENTS = 40, 15
MAX_FALLBACK_PROMPT_LENGTH = 3000

SYSTEM_PROMPT = """\
You are the assistant of Pulse, a monitor. The user has scheduled the request below, and your reply is sent \
to them as a chat message. They can't answer questions now.

Pulse's latest records follow the request, one JSON object a line. If they are enough, answer immediately. \
Otherwise use the tools, which are read-only; ask for all that you need in one turn.

Write plain text with no Markdown, briefly unless the request asks for more. Say so if you can't find \
something out, and invent nothing."""


def run_scheduled_task(runtime: Runtime, name: str, *, scheduled: bool = True) -> RunResult:
    """Run the task `name`, or raise `PulseError` if there is none. A manual run always calls and sends."""
    tasks, now, zone = runtime.resolved.scheduled_tasks, get_utc_now(), runtime.config.timezone
    if name not in tasks:
        suggestion = format_suggestion(name[:100], tasks)
        raise PulseError(f"there is no scheduled task {truncate_text(name, 100)!r}{suggestion}")
    task, readings = tasks[name], get_current_readings(runtime, runtime.resolved.checks, now)
    with runtime.store.read_transaction() as db:
        state = _load_run_state(db, name)
        request = render_prompt(task.prompt, build_template_data(readings))
        input_hash = compute_input_hash(task, request, readings, incidents.get_last_id(db))
        prompt = f"## The request\n{request}\n\n{_format_context(EvidenceReader(db, zone, now), readings)}"

    if scheduled and task.only_if_changed and state.answered_at and input_hash == state.answer_hash:
        summary = f"Skipped: the inputs are unchanged since {format_timestamp(state.answered_at, now, zone)}."
        with runtime.store.write_transaction() as db:
            events.add_event(db, "task.skip", name, summary, now, reason="unchanged")
        return RunResult("Unchanged", summary)
    try:
        tools = build_all_tools(runtime)
        response = call_model(runtime, ModelRequest(f"task {name}", SYSTEM_PROMPT, prompt, tools))
    except Exception as error:
        failure = ModelCallError.from_exception(error)
        return _enqueue_fallback(runtime, name, task, request, input_hash, failure, scheduled=scheduled)

    message = Message(title=name, sections=(MessageSection(text=response.text),))
    with runtime.store.write_transaction() as db:
        target = enqueue_report(runtime, db, name, message, task.channel, task.address, scheduled=scheduled)
        TASK_STATES.put(db, name, _load_run_state(db, name).with_answer(input_hash, now))
        summary = f"Queued for {target} ({response.spend}): {truncate_text(response.text, 300)}"
        data = {"text": response.text, "usd": response.spend.usd, "tools": response.tools_used}
        events.add_event(db, "task.done", name, summary, get_utc_now(), **data)
    return RunResult("Sent", summary)


def _enqueue_fallback(
    runtime: Runtime,
    name: str,
    task: ScheduledTask,
    request: str,
    input_hash: str,
    failure: ModelCallError,
    *,
    scheduled: bool,
) -> RunResult:
    """Queue the rendered prompt `request` in place of a response, since it contains the requested values."""
    now, event_type = get_utc_now(), "task.error" if failure.reason.is_failure else "task.skip"
    today = now.astimezone(runtime.config.timezone).date()
    with runtime.store.write_transaction() as db:
        state = _load_run_state(db, name)
        if scheduled and not state.can_send_fallback(task, input_hash, today):
            summary = f"Nothing was sent: {failure}, which was already reported."
        else:
            text = f"No LLM response, because {failure}. The prompt was:"
            section = MessageSection(text=text, quote=truncate_text(request, MAX_FALLBACK_PROMPT_LENGTH))
            message = Message(title=name, sections=(section,))
            target = enqueue_report(
                runtime, db, name, message, task.channel, task.address, scheduled=scheduled
            )
            TASK_STATES.put(db, name, state.with_fallback(input_hash, today))
            summary = f"Queued for {target} without an LLM response, because {failure}."
        events.add_event(db, event_type, name, summary, now, reason=failure.reason)
    return RunResult("Unanswered", summary)


def _format_context(reader: EvidenceReader, readings: Mapping[str, Reading]) -> str:
    """Format the checks and recent incidents. The size is bounded for any number of checks."""
    worst_first = sorted(readings.items(), key=lambda item: -item[1].status.rank)
    since = {
        (name, state.reading.status): reader.format_time(state.since)
        for name, state in states.get_states(reader.db).items()
    }
    checks = [
        {
            "check": name,
            "status": reading.status,
            "since": since.get((name, reading.status)),
            "message": truncate_text(reading.message, 200),
        }
        for name, reading in worst_first[:MAX_LISTED_CHECKS]
    ]
    if omitted := worst_first[MAX_LISTED_CHECKS:]:
        count_text = format_count(len(omitted), "check")
        checks.append({"not_listed": f"{count_text}, none worse than {omitted[0][1].status}"})
    recent = incidents.list_open(reader.db, reader.now - DAY)
    entries = [
        {
            "check": item.check,
            "opened": reader.format_time(item.opened_at),
            "lasted": format_incident_duration(item),
            "message": truncate_text(item.message, 200),
        }
        for item in recent[-MAX_LISTED_INCIDENTS:]
    ]
    sections = {
        f"The checks, as of {reader.format_time(reader.now)} ({reader.zone})": format_json_lines(*checks),
        f"Incidents of the last day ({len(recent)}), the latest last": format_json_lines(*entries),
    }
    return "\n\n".join(f"## {heading}\n{text or 'None.'}" for heading, text in sections.items())


def _load_run_state(db: Db, name: str) -> TaskRunState:
    return TASK_STATES.get(db, name) or TaskRunState()

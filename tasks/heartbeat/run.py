"""The tasks of the `heartbeat` flow. Every run records exactly one event, whatever its outcome."""

from dataclasses import dataclass, replace
from datetime import datetime
from time import monotonic

from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.chat.inbox import Destination
from ...models.common.masking import mask_data, mask_secrets
from ...models.common.text import format_user_error, truncate_text
from ...models.common.times import format_timestamp, get_utc_now
from ...models.deployment_names import HEARTBEAT
from ...models.heartbeat.reply_parser import HeartbeatReply, ReplyStatus, parse_reply
from ...models.heartbeat.result import HeartbeatResult, SkipReason, check_active_hours, find_duplicate
from ...models.notifications.notification import Message, MessageSection, Notification, Purpose
from ...store import Db, alerts, events, pause_state
from ...store.notifications import outbox
from ..brain.conversation import ModelRequest, ModelResponse
from ..brain.meter import get_brain
from ..chat.last_conversation import get_last_destination
from ..checks.failures import normalize_cause
from ..monitor.current_readings import get_current_readings
from ..orchestration.task import task
from ..runtime.context import Runtime
from .gate import GateInputs, check_gate, collect_gate_inputs, invalidate_record, save_gate_state
from .prompt import PROMPT_FILE, SYSTEM_PROMPT, build_prompt, list_sent_messages, read_instructions

MAX_EXCERPT_LENGTH = 300


@dataclass(frozen=True)
class HeartbeatInputs:
    """What `evaluate_gate` collected for a run that calls the LLM."""

    start_time: float
    channel: str | None
    instructions: str
    gate: GateInputs
    open_reason: str
    """Why the gate is open. Empty for a manual run, or if no gate is configured."""
    sent_ids: tuple[int, ...]
    """The notifications that the prompt lists as sent. One may fail while the LLM call is in progress."""


@task("evaluate-gate")
def evaluate_gate(runtime: Runtime, *, scheduled: bool) -> HeartbeatInputs | HeartbeatResult:
    """Return the inputs for the LLM, or the result of the first rule that skips the call, cheapest first."""
    start_time, now, skip = monotonic(), get_utc_now(), HeartbeatResult.from_skip
    if (settings := runtime.config.heartbeat) is None:
        return skip(SkipReason.OFF, "Skipped: pulse.toml has no [heartbeat] table.")
    with runtime.store.read_transaction() as db:
        paused = pause_state.is_paused(db, HEARTBEAT)
    if paused and scheduled:
        return skip(SkipReason.PAUSED, "Skipped: the heartbeat is paused.")
    if outside_hours := check_active_hours(settings, now, runtime.config.timezone):
        return outside_hours
    deployed = runtime.deployed_config
    if not (instructions := deployed.heartbeat_prompt if deployed else read_instructions(runtime.home)):
        return skip(SkipReason.EMPTY, f"Skipped: {PROMPT_FILE} has only headings and comments.")
    get_brain(runtime)

    gate = collect_gate_inputs(runtime, settings, instructions, now)
    decision = check_gate(runtime, settings, gate, now) if scheduled else ""
    if isinstance(decision, HeartbeatResult):
        return decision
    invalidate_record(runtime, gate)
    with runtime.store.read_transaction() as db:
        sent_ids = tuple(sent.notification_id for sent in list_sent_messages(db, now))
    return HeartbeatInputs(start_time, settings.channel, instructions, gate, decision, sent_ids)


@task("build-prompt")
def build_request(runtime: Runtime, inputs: HeartbeatInputs) -> ModelRequest:
    gate, now = inputs.gate, get_utc_now()
    other_checks = runtime.resolved.checks.keys() - gate.readings
    readings = gate.readings | get_current_readings(runtime, other_checks, now)
    with runtime.store.read_transaction() as db:
        prompt = build_prompt(runtime, db, inputs.instructions, readings, gate.tool_results, now)
    return ModelRequest(HEARTBEAT, SYSTEM_PROMPT, prompt, gate.tools)


@task("queue-notification", summarize=lambda result: result.message)
def queue_notification(
    runtime: Runtime, inputs: HeartbeatInputs, response: ModelResponse, *, scheduled: bool
) -> HeartbeatResult:
    """Queue the LLM's message unless it is suppressed. One transaction deduplicates concurrent runs."""
    reply, now = parse_reply(response.text), get_utc_now()
    usage = response.event_data | {"duration": round(monotonic() - inputs.start_time, 3)}
    with runtime.store.write_transaction() as db:
        result = _check_suppression(runtime, db, reply, inputs.channel, now)
        result = result or _enqueue_message(runtime, db, reply, inputs.channel, now, scheduled=scheduled)
        if reason := inputs.open_reason:
            message = f"{result.message}\nThe gate was open: {reason}."
            result = replace(result, message=message, data=result.data | {"gate": reason})
        result = _add_event(db, replace(result, data=result.data | usage), now)
        sent_ids = (*inputs.sent_ids, *(sent.notification_id for sent in list_sent_messages(db, now)))
        save_gate_state(db, inputs.gate, response, reply, tuple(dict.fromkeys(sent_ids)), now)
        return result


def record_skip(runtime: Runtime, result: HeartbeatResult) -> HeartbeatResult:
    with runtime.store.write_transaction() as db:
        return _add_event(db, result, get_utc_now())


def record_error(runtime: Runtime, error: Exception, *, scheduled: bool) -> HeartbeatResult:
    """Record `error`. A broken heartbeat is as silent as a healthy one, so each cause alerts once a month."""
    now = get_utc_now()
    with runtime.store.write_transaction() as db:
        if isinstance(error, ModelCallError):  # `UsageMeter` raises the alerts for these
            return _add_event(db, HeartbeatResult.from_model_error(error), now)
        detail = format_user_error(error)
        if scheduled and detail:
            key = f"{HEARTBEAT}/{now:%Y-%m}/{normalize_cause(detail)}"
            alerts.add_internal_alert(db, key, f"The heartbeat can't run: {detail}.", now)
        return _add_event(db, HeartbeatResult.from_failure(ModelErrorReason.ERROR, detail), now)


def _check_suppression(
    runtime: Runtime, db: Db, reply: HeartbeatReply, channel: str | None, now: datetime
) -> HeartbeatResult | None:
    if reply.status is ReplyStatus.OK:
        detail = f": {_format_excerpt(reply.reason)}" if reply.reason else "."
        message = f"The LLM found nothing to report{detail}"
        # The reason can quote a finding, so only the conversation that would receive one may read it.
        destination, _ = _select_destination(runtime, db, channel)
        return HeartbeatResult.from_skip(
            SkipReason.OK, message, model_reason=reply.reason, destination=destination.model_dump()
        )
    if not reply.text:
        return HeartbeatResult.from_skip(SkipReason.EMPTY, "The LLM's reply contained no message.")
    if duplicate := find_duplicate(mask_secrets(reply.text), list_sent_messages(db, now), now):
        sent_at = format_timestamp(duplicate.sent_at, now, runtime.config.timezone)
        message = f"Suppressed as a duplicate of the notification of {sent_at}: {_format_excerpt(reply.text)}"
        return HeartbeatResult.from_skip(
            SkipReason.DUPLICATE, message, text=reply.text, notice=duplicate.notification_id
        )
    return None


def _select_destination(runtime: Runtime, db: Db, channel: str | None) -> tuple[Destination, bool]:
    """Return the destination of a finding, and whether it is the user's last conversation."""
    last_chat = None if channel else get_last_destination(db, runtime.config)
    return last_chat or Destination(channel=channel or runtime.config.main_channel), last_chat is not None


def _enqueue_message(
    runtime: Runtime, db: Db, reply: HeartbeatReply, channel: str | None, now: datetime, *, scheduled: bool
) -> HeartbeatResult:
    config = runtime.config
    destination, is_last_chat = _select_destination(runtime, db, channel)
    quiet_hours = config.quiet_hours if scheduled else None
    quiet_end = quiet_hours and quiet_hours.get_end_time(now, config.timezone)
    notification = Notification(
        key=f"{HEARTBEAT}/{now.isoformat()}/{events.get_last_id(db)}",
        **destination.model_dump(),
        purpose=Purpose.BRIEFING,
        message=Message(title="Heartbeat", sections=(MessageSection(text=reply.text),)),
        created_at=now,
        not_before=quiet_end or now,
        checks=(HEARTBEAT,),
    )
    target = destination.channel + (" (your last conversation)" if is_last_chat else "")
    if quiet_end:
        target += f", deferred by quiet hours until {format_timestamp(quiet_end, now, config.timezone)}"
    data: dict[str, object] = {
        "text": reply.text,
        "reason": reply.reason or ("" if reply.status else "The reply did not follow the format."),
        "parsed": reply.status is not None,
        "channel": destination.channel,
        "notice": outbox.enqueue_notification(db, notification),
    }
    message = f"Queued for {target}: {_format_excerpt(reply.text)}"
    return HeartbeatResult("Queued", message, "heartbeat.done", data)


def _add_event(db: Db, result: HeartbeatResult, now: datetime) -> HeartbeatResult:
    """Record `result` as an event, and return it with its secrets masked."""
    events.add_event(db, result.event_type, HEARTBEAT, result.message, now, **result.data)
    return replace(result, message=mask_secrets(result.message), data=mask_data(result.data))


def _format_excerpt(text: str) -> str:
    return truncate_text(" ".join(mask_secrets(text).split()), MAX_EXCERPT_LENGTH)

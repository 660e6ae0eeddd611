"""The gate, which skips the LLM call while the inputs of the last response are unchanged."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from ...models.checks.readings import Reading, Status
from ...models.common.text import format_count, format_user_error, truncate_text
from ...models.common.times import format_duration, format_timestamp
from ...models.heartbeat.auto_gate import MAX_NAMES_LENGTH, GateRecord, InputHashes, compute_hash
from ...models.heartbeat.reply_parser import HeartbeatReply, ReplyStatus
from ...models.heartbeat.result import HeartbeatResult, SkipReason
from ...models.heartbeat.settings import HeartbeatSettings
from ...store import Db, incidents, logs
from ...store.heartbeat import GATE_FINGERPRINT, GATE_RECORD, LAST_RESPONSE_TIME
from ...store.notifications import outbox
from ...utils.threads import run_in_thread, run_with_timeout
from ..brain.check_tools import build_all_tools
from ..brain.conversation import ModelResponse
from ..brain.user_tools import require_no_arguments
from ..monitor.current_readings import get_current_readings
from ..runtime.context import Runtime
from ..tools.tool import Tool, ToolResult
from .prompt import SYSTEM_PROMPT, is_undelivered
from .tool_recorder import ToolRecorder

MAX_LOG_PATTERNS = 200


@dataclass(frozen=True)
class AutoGateInputs:
    hashes: InputHashes
    recorder: ToolRecorder


@dataclass(frozen=True)
class GateInputs:
    """The values that the gate compares. The LLM receives the same ones."""

    tools: list[Tool]
    readings: dict[str, Reading]
    tool_results: dict[str, ToolResult]
    """The results of the tools in `gate`."""
    fingerprint: str | None
    """The hash of the checks and tools in `gate`. None if that is empty."""
    auto: AutoGateInputs | None


def collect_gate_inputs(
    runtime: Runtime, settings: HeartbeatSettings, instructions: str, now: datetime
) -> GateInputs:
    tools = build_all_tools(runtime)
    gate_names = runtime.resolved.tools.keys() & settings.gate
    gate_tools = [tool for tool in tools if tool.name in gate_names]
    futures = {tool.name: run_in_thread(lambda tool=tool: _run_gate_tool(tool)) for tool in gate_tools}
    results = {name: future.result() for name, future in futures.items()}
    check_names = runtime.resolved.checks if settings.auto_gate else settings.gate
    readings = get_current_readings(runtime, check_names, now)
    with runtime.store.read_transaction() as db:
        states = {name: _get_check_state(runtime, db, name, reading) for name, reading in readings.items()}
        notes = {incident.check: incident.note for incident in incidents.list_open(db)}
    gate_states = {name: state for name, state in states.items() if name in settings.gate}
    gate_json = json.dumps([gate_states, results], sort_keys=True, default=str)
    fingerprint = sha256(gate_json.encode()).hexdigest() if settings.gate else None
    if not settings.auto_gate:
        return GateInputs(tools, readings, results, fingerprint, None)
    hashes = InputHashes(
        prompt=compute_hash([SYSTEM_PROMPT, instructions]),
        model=compute_hash(runtime.resolved.brain.model_dump(mode="json")),
        tools={tool.name: compute_hash(tool.definition) for tool in tools},
        checks={name: compute_hash([state, notes.get(name)]) for name, state in states.items()},
    )
    recorder = ToolRecorder(tools)
    return GateInputs(recorder.wrap_tools(), readings, results, fingerprint, AutoGateInputs(hashes, recorder))


def check_gate(
    runtime: Runtime, settings: HeartbeatSettings, inputs: GateInputs, now: datetime
) -> HeartbeatResult | str:
    """Return the skip if the gate is closed, else why it is open. That is "" if no gate is configured."""
    if not (inputs.fingerprint or inputs.auto):
        return ""
    with runtime.store.read_transaction() as db:
        responded_at, fingerprint = LAST_RESPONSE_TIME.get(db), GATE_FINGERPRINT.get(db)
        record = GATE_RECORD.get(db) if inputs.auto else None
        notifications = [outbox.get_notification(db, id) for id in record.notification_ids] if record else []
    if record and record.invalid_reason:
        return record.invalid_reason
    if responded_at is None or (inputs.auto and not record):
        return "no LLM run is recorded"
    if not responded_at <= now < responded_at + settings.max_age:
        return f"the LLM has not responded in the last {format_duration(settings.max_age)}"
    gate_names = truncate_text(", ".join(settings.gate), MAX_NAMES_LENGTH)
    if inputs.fingerprint and inputs.fingerprint != fingerprint:
        return f"a result of {gate_names} changed"
    if not (inputs.auto and record):
        message = f"Skipped: the gate ({gate_names}) is unchanged."
        return HeartbeatResult.from_skip(SkipReason.UNCHANGED, message)
    if any(map(is_undelivered, notifications)):
        return "a notification was not delivered"
    auto = inputs.auto
    if change := auto.hashes.describe_change(record.hashes) or auto.recorder.replay_calls(record.calls):
        return change
    names = dict.fromkeys([*inputs.tool_results, *(call.name for call in record.calls)])
    call_count = len(inputs.tool_results) + len({call.key for call in record.calls})
    message = (
        f"Skipped: {format_count(call_count, 'tool result')} "
        f"({truncate_text(', '.join(names), MAX_NAMES_LENGTH)}), the checks and the prompt are unchanged "
        f"since {format_timestamp(responded_at, now, runtime.config.timezone)}."
    )
    return HeartbeatResult.from_skip(SkipReason.UNCHANGED, message, replayed_tools=list(names))


def invalidate_record(runtime: Runtime, inputs: GateInputs) -> None:
    """Open `auto_gate` before an LLM call, so that it stays open if the call fails or the process dies."""
    if inputs.auto:
        record = GateRecord(hashes=inputs.auto.hashes, invalid_reason="the last LLM run did not finish")
        with runtime.store.write_transaction() as db:
            GATE_RECORD.put(db, record)


def save_gate_state(
    db: Db,
    inputs: GateInputs,
    response: ModelResponse,
    reply: HeartbeatReply,
    notification_ids: tuple[int, ...],
    now: datetime,
) -> None:
    """Store what the next run compares. Call this in the transaction that queues the reply's notification."""
    if inputs.fingerprint or inputs.auto:
        LAST_RESPONSE_TIME.put(db, now)
    if inputs.fingerprint:
        GATE_FINGERPRINT.put(db, inputs.fingerprint)
    else:
        GATE_FINGERPRINT.delete(db)
    if not inputs.auto:
        GATE_RECORD.delete(db)
        return
    record = GateRecord(
        hashes=inputs.auto.hashes,
        calls=tuple(inputs.auto.recorder.calls),
        notification_ids=notification_ids,
        invalid_reason=_get_invalid_reason(inputs.auto.recorder, inputs.tool_results, response, reply),
    )
    GATE_RECORD.put(db, record)


def _get_invalid_reason(
    recorder: ToolRecorder, results: Mapping[str, ToolResult], response: ModelResponse, reply: HeartbeatReply
) -> str:
    if failed_names := [*recorder.failed_names, *(name for name, result in results.items() if result.failed)]:
        return f"the tool {failed_names[0]} failed in the last LLM run"
    if len(response.tools_used) > len(recorder.calls):
        return "the last LLM run made an invalid tool call"
    if response.is_from_fallback:
        return "a fallback model wrote the last reply"
    if response.is_truncated or (reply.status is not ReplyStatus.OK and not reply.text):
        return "the last LLM reply was incomplete"
    return "" if recorder.calls or results else "the last LLM run called no tool"


def _run_gate_tool(tool: Tool) -> ToolResult:
    """Return the output of `tool`, neither truncated nor masked, so that the gate detects every change."""
    require_no_arguments(tool)
    try:
        return ToolResult(run_with_timeout(tool.timeout, tool.function))
    except Exception as error:
        return ToolResult(format_user_error(error), failed=True)


def _get_check_state(runtime: Runtime, db: Db, name: str, reading: Reading) -> object:
    """Return the check's state without the values that drift, such as latency and free bytes."""
    if runtime.resolved.checks[name].raises_own_alerts and reading.status is not Status.UNKNOWN:
        # A log's reading covers only the last few seconds. The lasting change is a new log pattern.
        patterns = logs.list_patterns(db, name, MAX_LOG_PATTERNS)
        return max((pattern.first_seen for pattern in patterns), default=None)
    return reading.status, reading.cause, sorted(reading.parts)

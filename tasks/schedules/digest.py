"""The morning briefing and the evening summary."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Literal

from ...models.brain.budget import get_month_start
from ...models.brain.diagnosis_requests import MAX_REQUEST_AGE
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.checks.readings import Status
from ...models.common.run_result import RunResult
from ...models.common.text import format_count, truncate_text
from ...models.common.times import get_utc_now
from ...models.deployment_names import RESPOND
from ...models.events import Event
from ...models.incidents.incident import CheckState
from ...models.metrics.anomaly import ANOMALY_EVENT
from ...models.schedules.digest import (
    INITIAL_PERIOD,
    CheckWarning,
    Digest,
    DigestItem,
    DigestState,
    build_incident_item,
    iter_anomaly_items,
    iter_disk_items,
    iter_log_items,
    iter_task_items,
    iter_warning_items,
)
from ...models.triage import HoldReason
from ...store import Db, alerts, events, incidents, logs, pause_state
from ...store.brain import calls
from ...store.checks import states
from ...store.metrics import history
from ...store.schedules import DIGEST_STATE
from ..brain.conversation import ModelRequest, ModelResponse, call_model
from ..brain.evidence import format_json_lines
from ..notifications.enqueue import enqueue_report
from ..runtime.context import Runtime

DigestPart = Literal["morning", "evening"]

DEPLOYMENTS: dict[DigestPart, str] = {"morning": "morning-briefing", "evening": "evening-summary"}
MAX_EVENTS, MAX_LOG_PATTERNS, MAX_SYSTEM_PATTERNS = 10_000, 2000, 3
MAX_EVIDENCE_LENGTH, MAX_EXPLANATION_LENGTH = 600, 2500

SYSTEM_PROMPT = """\
You write one section of the digest of Pulse, a monitor. The digest lists the items below already, so do not \
restate them. Each is new to the user, who runs these systems, and nothing has explained it yet.

In plain text with no Markdown, give each a line or two: its check's name, what it likely means, and what to \
do, or that it can wait. Group items with one cause. Use at most 200 words, and invent nothing."""

_TRANSITIONS = ("opened", "reopened", "worse", "blind", "flapping", "recovered")
# After downtime both digests run concurrently, and the second must start from the state of the first.
digest_lock = threading.Lock()


def run_digest(runtime: Runtime, part: DigestPart, *, scheduled: bool = True) -> RunResult:
    """Queue a digest if any item is new. One transaction also saves the state, so a crash loses no item."""
    name = DEPLOYMENTS[part]
    with digest_lock:
        with runtime.store.read_transaction() as db:
            stored = DIGEST_STATE.get(db)
            digest = build_digest(runtime, db, get_utc_now())
        unexplained = digest.unexplained_items
        response = _explain_items(runtime, unexplained) if unexplained else None
        with runtime.store.write_transaction() as db:
            if DIGEST_STATE.get(db) != stored:
                message = "Nothing was sent: another process has just written the digest."
                events.add_event(db, "digest.skip", name, message, get_utc_now(), reason="overtaken")
                return RunResult("Skipped", message)
            explained = unexplained if isinstance(response, ModelResponse) else ()
            DIGEST_STATE.put(db, digest.build_next_state(explained))
            if digest.new_items:
                return _enqueue_digest(runtime, db, name, digest, response, scheduled=scheduled)
            message = f"Nothing was sent: nothing is new {digest.period}."
            events.add_event(db, "digest.skip", name, message, get_utc_now(), reason="nothing new")
            return RunResult("Quiet", message)


def build_digest(runtime: Runtime, db: Db, now: datetime) -> Digest:
    """Collect the items since the last digest. This writes nothing and makes no LLM call."""
    previous = DIGEST_STATE.get(db) or DigestState(until=now - INITIAL_PERIOD)
    zone, since, last_event_id = runtime.config.timezone, previous.until, events.get_last_id(db)
    checks = runtime.resolved.checks
    current = {name: state for name, state in states.get_states(db).items() if name in checks}

    def list_new_events(*types: str) -> list[Event]:
        # Select by ID: an incident is dated by its first reading, which may precede the last digest.
        start, after_id = None if previous.last_event_id else since, previous.last_event_id
        matches = events.find_events(db, types=types, since=start, after_id=after_id, last=MAX_EVENTS)
        return [event for event in matches if event.id <= last_event_id]

    repeats = logs.list_repeats(db, since, MAX_LOG_PATTERNS, system=False)
    repeats += logs.list_repeats(db, since, MAX_SYSTEM_PATTERNS, system=True)
    changes = list_new_events(*(f"alert.{transition}" for transition in _TRANSITIONS))
    # A warning just before or after a failure is reported as part of that incident.
    failed = {event.subjects for event in changes}
    warnings = [event for event in list_new_events("check.warned") if event.subjects not in failed]
    items = [
        *_iter_incident_items(runtime, db, changes, now),
        *iter_warning_items(_iter_warnings(runtime, warnings, current), previous),
        *iter_log_items(repeats, previous),
        *iter_anomaly_items(list_new_events(ANOMALY_EVENT)),
    ]
    for state in current.values():
        if state.type == "disk":
            items += iter_disk_items(state, history.get_first_metrics(db, state.name, since), previous)
        elif state.type == "tasks":
            items += iter_task_items(state, previous)
    period_spend, month_spend = calls.sum_spend(db, since), calls.sum_spend(db, get_month_start(now, zone))
    return Digest(previous, now, zone, last_event_id, items, period_spend, month_spend)


def _iter_incident_items(
    runtime: Runtime, db: Db, changes: Sequence[Event], now: datetime
) -> Iterator[DigestItem]:
    """Yield the open incidents, and those that changed outside maintenance windows and snoozes."""
    changed = {
        alert.incident_id
        for alert in alerts.get_alerts(db, [event.data["alert"] for event in changes])
        if not any(hold in alert.hold_reason for hold in (HoldReason.MAINTENANCE, HoldReason.SNOOZE))
    }
    candidates = incidents.list_open_or_notified(db, min((event.time for event in changes), default=now))
    relevant = [incident for incident in candidates if incident.is_open or incident.id in changed]
    if not relevant:
        return
    diagnosis_events: dict[str, list[Event]] = defaultdict(list)
    start = min(incident.opened_at for incident in relevant)
    for event in events.find_events(
        db, types=["brain.answered", "brain.reused"], since=start, last=MAX_EVENTS
    ):
        for check in event.subjects:
            diagnosis_events[check].append(event)
    can_call_model, zone = not pause_state.is_paused(db, RESPOND), runtime.config.timezone
    for incident in sorted(relevant, key=lambda incident: (not incident.is_open, -incident.severity.rank)):
        start, end = incident.opened_at, incident.notified_at + MAX_REQUEST_AGE
        matches = [event for event in diagnosis_events[incident.check] if start <= event.time <= end]
        diagnosis = matches[0].data.get("diagnosis", "") if matches else ""
        item = build_incident_item(incident, diagnosis, is_new=incident.id in changed, now=now, zone=zone)
        yield item if can_call_model else replace(item, evidence="")


def _iter_warnings(
    runtime: Runtime, past_events: Sequence[Event], current: Mapping[str, CheckState]
) -> Iterator[CheckWarning]:
    def is_reportable(check: str, time: datetime) -> bool:
        is_configured = check in current and current[check].type != "tasks"
        return is_configured and not runtime.config.find_maintenance(check, time)

    for event in past_events:
        if is_reportable(check := event.subjects[0], event.time):
            yield CheckWarning(check=check, message=event.data["message"], cause=event.data["cause"])
    for name, state in current.items():
        reading, is_log = state.reading, state.type == "log"
        # Log records are counted by pattern. A cause means that the log is unreadable, and explains why.
        if reading.status is Status.WARN and state.type != "tasks" and (reading.cause or not is_log):
            message, cause = reading.message, reading.cause
            yield CheckWarning(
                check=name, message=message, cause=cause, is_active=True, is_self_explanatory=is_log
            )


def _explain_items(runtime: Runtime, items: Sequence[DigestItem]) -> ModelResponse | ModelCallError:
    """Ask the LLM to explain `items`. It gets no tools, so this is a single call."""
    lines = [
        {"topic": item.topic, "item": truncate_text(item.evidence, MAX_EVIDENCE_LENGTH)} for item in items
    ]
    try:
        return call_model(runtime, ModelRequest("digest", SYSTEM_PROMPT, format_json_lines(*lines)))
    except Exception as error:
        return ModelCallError.from_exception(error)


def _enqueue_digest(
    runtime: Runtime,
    db: Db,
    name: str,
    digest: Digest,
    response: ModelResponse | ModelCallError | None,
    *,
    scheduled: bool,
) -> RunResult:
    explanation = response.text if isinstance(response, ModelResponse) else ""
    title = name.replace("-", " ").capitalize()
    message = digest.build_message(title, truncate_text(explanation, MAX_EXPLANATION_LENGTH))
    if isinstance(response, ModelResponse):
        detail, data = f"explained by the LLM ({response.spend})", {"calls": response.spend.calls}
    elif response:
        detail, data = f"with no explanation, because {response}", {"reason": response.reason}
        if response.reason is not ModelErrorReason.NO_MODEL:
            message = message.with_footnote(f"Not explained: {response}.")
    else:
        detail, data = "with no LLM call, because nothing needed explaining", {}
    channel = enqueue_report(runtime, db, name, message, runtime.config.digests.channel, scheduled=scheduled)
    item_count = format_count(len(digest.new_items), "new item")
    summary = f"Queued for {channel}: {item_count} {digest.period}, {detail}."
    events.add_event(db, "digest.done", name, summary, get_utc_now(), text=message.to_plain_text(), **data)
    return RunResult("Sent", summary)

"""Explains why a notification was sent or suppressed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime

from ...models.alerts.alert import SELF_CHECK_NAME
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.text import format_count, truncate_text
from ...models.common.times import format_duration, format_timestamp
from ...models.deployment_names import BRIEFING, HEARTBEAT, NAG
from ...models.events import Event
from ...models.incidents.incident import CheckState, Incident, PendingTransition
from ...models.pool import get_liveness_check_name
from ...store import Db, events, incidents, logs
from ...store.brain import diagnoses
from ..monitor.conditional_tasks import list_matching_checks
from ..nag.reminders import describe_next_reminder
from ..relevance.diagnostics import explain_location, explain_module
from ..runtime.context import Runtime
from .incidents import list_check_names
from .status import StatusSnapshot, get_status
lazy from ..escalation import explain_escalation
lazy from ..hub.diagnostics import explain_peer
lazy from ..triage import load_triage_context

MAX_LISTED_PATTERNS = 10


@dataclass(frozen=True)
class Explanation:
    name: str
    reasons: list[str]
    """The current state."""
    events: list[Event]
    """The recent history, oldest first."""


def resolve_names(runtime: Runtime, name: str | None, default_names: Collection[str] = ()) -> list[str]:
    """Return what to explain: `name` or its incident's check, else `default_names`, else what is failing."""
    with runtime.store.read_transaction() as db:
        checks_by_id = {str(incident.id): incident.check for incident in incidents.list_open(db)}
    if name:
        return [checks_by_id.get(name.removeprefix("#"), name)]
    if names := list(default_names or checks_by_id.values()):
        return names
    raise PulseError('no incident is open; name what to explain, as in "why heartbeat"')


def explain_name(
    runtime: Runtime,
    name: str,
    now: datetime,
    *,
    deployments: Collection[str],
    last: int,
    redact_private: bool = True,
) -> Explanation:
    """Explain a check, module, path, channel, peer, deployment, or any other subject of events.

    `redact_private` omits the errors of private collectors.
    """
    snapshot = get_status(runtime, now, checks=[name, get_liveness_check_name(name)])
    with runtime.store.read_transaction() as db:
        checks = list_check_names(db, runtime)
        if name in runtime.config.hosts and name not in checks and get_liveness_check_name(name) in checks:
            name = get_liveness_check_name(name)
        history = events.find_events(db, about=name, last=last)
        reasons: list[str] = []
        if name in checks:
            cause = _describe_cause(db, snapshot.incidents.get(name))
            reasons += [*explain_check(name, snapshot), *cause, *_describe_history(db, name, now)]
        if runtime.config.has_escalation:
            reasons += explain_escalation(db, name, load_triage_context(db, runtime, now))
        if name in runtime.resolved.modules:
            reasons += explain_module(runtime, db, name, now)
            if hold_reason := snapshot.hold_reasons.get(name):
                reasons.append(f"A decision is suppressed: {hold_reason}.")
        if name in runtime.config.tasks and name in runtime.resolved.conditional_tasks:
            reasons.append(_explain_condition(name, list_matching_checks(db, name)))
        if name == "brain":
            reasons.append(f"LLM: {snapshot.brain.summary}.")
            history = history or events.find_events(db, types=["brain"], last=last)
    peers: list[str] = []
    if runtime.home.registry:
        peer_reasons, peers = explain_peer(runtime, name, now)
        reasons += peer_reasons
    for collector in snapshot.collectors.values():
        if name in (collector.name, BRIEFING):
            reasons += collector.explain_status(runtime.config, now, redact_private=redact_private)
    if channel := snapshot.channels.get(name):
        state = f"last failed with: {channel.error}" if channel.error else "has no known error"
        reasons.append(
            f"The channel {name} has {format_count(channel.pending, 'queued notification')}, and {state}."
        )
    if action := runtime.config.actions.get(name):
        reasons.append(f"The action {name} is offered by incidents of {', '.join(action.checks)}.")
    if name in runtime.config.mcp:
        reasons.append(f"The MCP server {name} is started on demand; `pulse doctor` tests it.")
    if name in deployments:
        until = snapshot.resume_times.get(name)
        remaining = f" until {format_timestamp(until, now, runtime.config.timezone)}" if until else ""
        reasons.append(
            f"The deployment {name} is {'paused' if name in snapshot.paused else 'on'}{remaining}."
        )
        if name == NAG:
            with runtime.store.read_transaction() as db:
                reasons.append(describe_next_reminder(db, runtime.config, now))
    elif name == HEARTBEAT and runtime.config.heartbeat is None:
        reasons.append("The heartbeat is disabled: pulse.toml has no [heartbeat] table.")
    elif name == BRIEFING:
        reasons.append("The briefing is disabled: pulse.toml has no [collectors.NAME] table.")
    elif name == "morning-briefing" and snapshot.collectors:
        reasons.append("Collectors are configured, so the deployment briefing replaces it.")
    if not reasons and not history:
        with runtime.store.read_transaction() as db:
            reasons = explain_location(runtime, db, name, now)
    if not reasons and not history:
        known = [*checks, *runtime.resolved.modules, *snapshot.collectors, *snapshot.channels]
        known += [
            *deployments,
            "brain",
            *runtime.config.tasks,
            *runtime.config.actions,
            *runtime.config.mcp,
            *peers,
        ]
        raise PulseError(f"nothing is known about {name!r}{format_suggestion(name, known)}")
    return Explanation(name, reasons, history)


def explain_check(name: str, snapshot: StatusSnapshot) -> Iterator[str]:
    """Yield the check's state, and why it is or is not notified."""
    if SELF_CHECK_NAME in snapshot.paused:
        yield "No check runs, because the deployment pulse is paused."
    if not (state := snapshot.checks.get(name)):
        yield f"{name} has not run yet."
        return
    reading, age = state.reading, format_duration(snapshot.now - state.checked_at)
    yield f"{name} has been {reading.status} for {format_duration(snapshot.now - state.since)}."
    yield f"Its last reading, {age} ago: {reading.message}"
    if incident := snapshot.incidents.get(name):
        yield f"Incident #{incident.id} is open; {snapshot.format_incident_state(incident)}."
        if not reading.status.is_failing:
            yield "The incident resolves after the recovery is confirmed."
        elif name not in snapshot.hold_reasons:
            yield "The same failure is not notified again, unless it gets worse."
    elif hold_reason := snapshot.hold_reasons.get(name):
        yield f"An alert is suppressed: {hold_reason}."
    elif until := snapshot.snoozed.get(name):
        yield f"It is snoozed for another {format_duration(until - snapshot.now)}."
    elif reason := _explain_no_alert(state):
        yield reason


def _describe_cause(db: Db, incident: Incident | None) -> Iterator[str]:
    """Yield the probable cause of `incident` or its lead, once triage has found evidence."""
    if incident and (evidence := incidents.INCIDENT_EVIDENCE.get(db, str(incident.lead_id or incident.id))):
        section = evidence.to_sections()[0]
        yield ": ".join(filter(None, (section.heading, section.text)))


def _describe_history(db: Db, name: str, now: datetime) -> Iterator[str]:
    for pattern in logs.list_patterns(db, name, MAX_LISTED_PATTERNS):
        age = format_duration(now - pattern.last_seen)
        yield (
            f"{truncate_text(pattern.headline, 200)}\n"
            f"    {format_count(pattern.count, 'time')}, last {age} ago; {pattern.reason.description}."
        )
    if diagnosis := diagnoses.get_latest(db, name):
        age = format_duration(now - diagnosis.created_at)
        yield f"The last diagnosis, from {age} ago: {diagnosis.text}"


def _explain_condition(task: str, matching: Collection[str]) -> str:
    if not matching:
        return f"The condition of the task {task} matches no check."
    names = truncate_text(", ".join(matching), 200)
    return f"The condition of the task {task} matches {names}. It fires again only after it has cleared."


def _explain_no_alert(state: CheckState) -> str:
    if state.confirmation.pending_transition is PendingTransition.FAILURE:
        return "A failure is notified after two more probes have confirmed it."
    if state.type == "log":
        return ""
    if state.reading.status is Status.WARN:
        return "A warning is listed in the digest; it sends no notification and calls no LLM."
    return "The check is healthy, so no notification was sent."

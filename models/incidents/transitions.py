"""The incident state machine: how readings open, escalate and resolve an incident."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

from ..checks.readings import Reading, Status, get_worst_status
from ..common.backoff import compute_backoff
from ..common.times import DAY, HOUR, MINUTE, SECOND, format_duration
from .incident import CheckState, ConfirmationState, Incident, PendingTransition, Transition

REPROBE_DELAY = 10 * SECOND
FLAP_WINDOW_SIZE = 20
FLAP_THRESHOLD = 8
STABLE_PERIOD, FLAPPING_STABLE_PERIOD = 3 * MINUTE, 5 * MINUTE
"""A check that has passed for this long, and for three intervals, has recovered whatever its history."""
MIN_REMINDER_INTERVAL, MAX_REMINDER_INTERVAL = HOUR, DAY

NotifiedConditions = dict[str, datetime | None]


@dataclass(frozen=True)
class TransitionResult:
    confirmation: ConfirmationState
    incident: Incident | None
    """The check's latest incident, after the update."""
    transition: Transition | None = None
    """The transition to alert on, if any."""
    reason: str = ""
    """Why there is no transition. If not empty, it is recorded as an event."""


def advance_incident(state: CheckState, incident: Incident | None) -> TransitionResult:
    """Apply the new reading in `state` to `incident`, the check's latest incident (open or closed)."""
    failing = state.reading.status.is_failing
    recent = (state.confirmation.recent_results + ("x" if failing else "."))[-FLAP_WINDOW_SIZE:]
    confirmation = state.confirmation.model_copy(update={"recent_results": recent})
    if confirmation.started_at and confirmation.started_at > state.checked_at:  # the clock was set back
        confirmation = confirmation.model_copy(update={"started_at": state.checked_at})
    if incident and incident.is_open:
        if failing:
            return _handle_ongoing_failure(confirmation, incident, state)
        return _handle_recovery(confirmation, incident, state.checked_at)
    if failing:
        return _handle_new_failure(confirmation, incident, state)
    reason = "Passed again before the failure was confirmed." if confirmation.pending_transition else ""
    return TransitionResult(_reset_streak(confirmation), incident, reason=reason)


def refresh_conditions(
    conditions: Mapping[str, datetime | None], present: Collection[str], retention: timedelta, now: datetime
) -> NotifiedConditions:
    """Timestamp the `conditions` not in `present`, and drop them after `retention` to alert again."""
    kept: NotifiedConditions = {}
    for condition, cleared_at in conditions.items():
        if condition in present:
            kept[condition] = None
        elif now - (cleared_at or now) < retention:
            kept[condition] = cleared_at or now
    return kept


def get_next_reminder(incident: Incident) -> datetime | None:
    if incident.acked_at or not incident.is_open:
        return None
    if incident.snoozed_until and incident.snoozed_until > incident.notified_at:
        return incident.snoozed_until
    if incident.severity is Status.UNKNOWN:
        return None
    delay = compute_backoff(incident.reminders, MIN_REMINDER_INTERVAL, MAX_REMINDER_INTERVAL)
    return incident.notified_at + delay


def _handle_new_failure(
    confirmation: ConfirmationState, previous: Incident | None, state: CheckState
) -> TransitionResult:
    reading, interval, now = state.reading, state.every, state.checked_at
    confirmation = _extend_streak(confirmation, PendingTransition.FAILURE, now)
    flapping = _count_state_changes(confirmation) >= FLAP_THRESHOLD
    if confirmation.unconfirmed and not flapping:
        reason = f"Probing again to confirm: {reading.headline}" if confirmation.streak == 1 else ""
        return TransitionResult(confirmation, previous, reason=reason)

    started_at = confirmation.started_at or now
    incident = Incident(
        check=state.name,
        severity=reading.status,
        message=reading.message,
        cause=reading.cause,
        opened_at=started_at,
        notified_at=now,
        notified_conditions=dict.fromkeys(_get_conditions(reading)),
    )
    transition = Transition.OPENED
    healthy_time = _get_healthy_time(previous, started_at)
    if previous and healthy_time < _get_reopen_window(interval) and not _has_other_cause(previous, reading):
        # Reopening keeps the incident and its thread. After a short recovery it adds a recovery delay.
        stable_period = max(STABLE_PERIOD, 3 * interval)
        delay = min(max(2 * healthy_time + 3 * previous.recovery_delay, 3 * interval), stable_period)
        delay = delay if healthy_time + previous.recovery_delay < stable_period else timedelta()
        history = previous.model_dump(include={"id", "opened_at", "transitions", "note"})
        incident = incident.model_copy(update={**history, "recovery_delay_s": delay.total_seconds()})
        transition = Transition.REOPENED
    if flapping:
        incident = _mark_flapping(incident, interval)
    return _emit_transition(confirmation, incident, transition, now)


def _handle_ongoing_failure(
    confirmation: ConfirmationState, incident: Incident, state: CheckState
) -> TransitionResult:
    reading, interval, now = state.reading, state.every, state.checked_at
    is_recovering = confirmation.pending_transition is PendingTransition.RECOVERY
    recovery_interrupted = is_recovering and not confirmation.unconfirmed
    if recovery_interrupted and _has_other_cause(incident, reading):
        closed = incident.model_copy(update={"closed_at": confirmation.started_at or now})
        result = _emit_transition(confirmation, closed, Transition.RECOVERED, now)
        restarted = ConfirmationState(recent_results="x", required_count=confirmation.required_count)
        return replace(result, confirmation=_extend_streak(restarted, PendingTransition.FAILURE, now))

    present = _get_conditions(reading)
    conditions = refresh_conditions(incident.notified_conditions, present, _get_reopen_window(interval), now)
    incident = incident.model_copy(update={"notified_conditions": conditions, "message": reading.message})

    is_flapping = recovery_interrupted or _count_state_changes(confirmation) >= FLAP_THRESHOLD
    if is_flapping and not incident.flapping:
        return _emit_transition(confirmation, _mark_flapping(incident, interval), Transition.FLAPPING, now)

    if incident.flapping and incident.acked_at and confirmation.recent_results == "x" * FLAP_WINDOW_SIZE:
        # The user acknowledged flapping, not a continuous outage.
        steady = incident.model_copy(update={"flapping": False, "acked_at": None, "reminders": 0})
        return _emit_transition(confirmation, steady, Transition.WORSENED, now)

    if not present <= conditions.keys():
        confirmation = _extend_streak(confirmation, PendingTransition.FAILURE, now)
        if confirmation.unconfirmed:
            return TransitionResult(confirmation, incident)
        changes = {
            "severity": get_worst_status(incident.severity, reading.status),
            "cause": reading.cause,
            "notified_conditions": conditions | dict.fromkeys(present),
            "reminders": 0,
            "acked_at": None,
            "snoozed_until": None,
        }
        transition = Transition.UNCHECKABLE if reading.status is Status.UNKNOWN else Transition.WORSENED
        return _emit_transition(confirmation, incident.model_copy(update=changes), transition, now)

    if (due := get_next_reminder(incident)) and now >= due:
        reminded = incident.model_copy(update={"reminders": incident.reminders + 1})
        return _emit_transition(confirmation, reminded, Transition.REMINDER, now)
    return TransitionResult(_reset_streak(confirmation), incident)


def _handle_recovery(confirmation: ConfirmationState, incident: Incident, now: datetime) -> TransitionResult:
    confirmation = _extend_streak(confirmation, PendingTransition.RECOVERY, now)
    started_at = confirmation.started_at or now
    if confirmation.unconfirmed:
        return TransitionResult(confirmation, incident)
    if now - started_at < incident.recovery_delay:
        delay = format_duration(incident.recovery_delay)
        reason = f"Passing, but the incident was reopened: it resolves after {delay} without a failure."
        return TransitionResult(
            confirmation, incident, reason=reason if confirmation.is_just_confirmed else ""
        )
    confirmation = (
        confirmation.model_copy(update={"recent_results": ""}) if incident.flapping else confirmation
    )
    closed = incident.model_copy(update={"closed_at": started_at})
    return _emit_transition(confirmation, closed, Transition.RECOVERED, now)


def _emit_transition(
    confirmation: ConfirmationState, incident: Incident, transition: Transition, now: datetime
) -> TransitionResult:
    updated = incident.model_copy(update={"notified_at": now, "transitions": incident.transitions + 1})
    return TransitionResult(_reset_streak(confirmation), updated, transition)


def _mark_flapping(incident: Incident, interval: timedelta) -> Incident:
    delay = min(max(2 * incident.recovery_delay, 10 * interval), max(FLAPPING_STABLE_PERIOD, 3 * interval))
    return incident.model_copy(update={"flapping": True, "recovery_delay_s": delay.total_seconds()})


def _get_healthy_time(previous: Incident | None, failed_at: datetime) -> timedelta:
    """Return the time from the end of the recovery delay of `previous` until `failed_at`."""
    if not (previous and previous.closed_at):
        return timedelta.max
    return failed_at - previous.closed_at - previous.recovery_delay


def _has_other_cause(incident: Incident, reading: Reading) -> bool:
    return bool(incident.cause and reading.cause) and incident.cause != reading.cause


def _get_conditions(reading: Reading) -> set[str]:
    reached = (Status.ERROR, Status.CRITICAL) if reading.status is Status.CRITICAL else (reading.status,)
    return {*(f"severity {status}" for status in reached), *(f"part {part}" for part in reading.parts)}


def _get_reopen_window(interval: timedelta) -> timedelta:
    return min(max(10 * MINUTE, 10 * interval), 6 * HOUR)


def _count_state_changes(confirmation: ConfirmationState) -> int:
    return sum(before != after for before, after in pairwise(confirmation.recent_results))


def _extend_streak(
    confirmation: ConfirmationState, pending: PendingTransition, now: datetime
) -> ConfirmationState:
    if confirmation.pending_transition is pending:
        return confirmation.model_copy(update={"streak": confirmation.streak + 1})
    return confirmation.model_copy(update={"pending_transition": pending, "streak": 1, "started_at": now})


def _reset_streak(confirmation: ConfirmationState) -> ConfirmationState:
    if not confirmation.pending_transition:
        return confirmation
    return ConfirmationState(
        recent_results=confirmation.recent_results, required_count=confirmation.required_count
    )

"""Turns external alerts into incidents, with the same state machine as checks."""

from collections import Counter
from datetime import datetime

from ...models.common.base import Model, PulseError
from ...models.common.times import HOUR, MINUTE, format_duration
from ...models.deployment_names import INTAKE
from ...models.incidents.incident import CheckState, Incident
from ...models.incidents.transitions import TransitionResult, advance_incident
from ...models.intake import payloads
from ...models.intake.payloads import MAX_ALERTS, ExternalAlert, InvalidPayloadError
from ...models.intake.settings import EXTERNAL_TYPE
from ...store import Db, alerts, events, incidents, pause_state
from ...store.checks import states
from ..monitor.recorder import build_alert
from ..runtime.context import Runtime

RESOLVED_RETENTION = HOUR
"""How long a resolved alert stays in `pulse status`, and supersedes older payloads that arrive late."""
_STARTS_AT = "starts_at"
"""The key of `ExternalAlert.starts_at` in the stored reading's data."""


class CapacityExceededError(PulseError):
    """Some alerts were rejected because too many are open. Retrying the payload is safe."""


class IntakeReceipt(Model):
    incidents: dict[str, int | None]
    """The id of each alert's latest incident, by alert name."""
    outcomes: dict[str, int]
    """The number of alerts by outcome: `opened`, `unchanged`, `recovered` and so on."""

    @property
    def message(self) -> str:
        summary = ", ".join(f"{number:,} {outcome}" for outcome, number in self.outcomes.items())
        names = ", ".join(list(self.incidents)[:5]) + (", …" if len(self.incidents) > 5 else "")
        return f"{summary}: {names}" if summary else "The body has no alerts."


def ingest_alerts(
    runtime: Runtime, body: object, source: str | None, now: datetime, sent_at: datetime | None = None
) -> IntakeReceipt:
    """Commit the alerts in `body`. `sent_at` is the original time of a payload that was queued.

    A rejected payload also raises an internal alert, because few senders report delivery errors.
    """
    try:
        batch = payloads.parse_payload(body, source)
        if conflicts := [alert.name for alert in batch.alerts if alert.name in runtime.resolved.checks]:
            raise InvalidPayloadError(f"{conflicts[0]} is the name of a check; send it under another source")
    except InvalidPayloadError as error:
        with runtime.store.write_transaction() as db:
            _report_problem(db, "refused", f"An alert from another tool was rejected: {error}.", now)
        raise
    incident_ids: dict[str, int | None] = {}
    outcomes = Counter[str]()
    with runtime.store.write_transaction() as db:
        known = set(states.list_names(db, EXTERNAL_TYPE))
        firing = known.intersection(incidents.list_open_checks(db))
        # Resolved alerts first, since they free capacity.
        for alert in sorted(batch.alerts, key=lambda alert: alert.reading.status.is_failing):
            name, failing = alert.name, alert.reading.status.is_failing
            if failing and name not in firing and len(firing) >= MAX_ALERTS:
                outcomes["refused"] += 1
            elif not failing and name not in known and len(known) >= 2 * MAX_ALERTS:
                outcomes["unchanged"] += 1
            else:
                outcome, incident = _ingest_alert(db, alert, now, sent_at)
                outcomes[outcome] += 1
                incident_ids[name] = incident and incident.id
                known.add(name)
                (firing.add if incident and incident.is_open else firing.discard)(name)
        if batch.truncated_count:
            text = f"A webhook omitted {batch.truncated_count:,} alerts. Raise the sender's `max_alerts`."
            _report_problem(db, "truncated", text, now)
        full_message = f"{MAX_ALERTS:,} external alerts are open; new ones are rejected until some resolve"
        if outcomes["refused"]:
            _report_problem(db, "full", f"{full_message}.", now)
    if outcomes["refused"]:
        raise CapacityExceededError(full_message)
    return IntakeReceipt(incidents=incident_ids, outcomes=outcomes)


def reconcile_alerts(runtime: Runtime, now: datetime) -> None:
    """Apply time-based transitions: reminders, delayed recoveries, and expiry after `forget_after`."""
    timeout = runtime.config.intake.forget_after
    with runtime.store.read_transaction() as db:
        if not states.list_names(db, EXTERNAL_TYPE) or pause_state.is_paused(db, INTAKE):
            return
    with runtime.store.write_transaction() as db:
        open_incidents = {incident.check: incident for incident in incidents.list_open(db)}
        for name, state in states.get_states(db, states.list_names(db, EXTERNAL_TYPE)).items():
            if not (incident := open_incidents.get(name)):
                if now - state.since >= RESOLVED_RETENTION:
                    states.delete_states(db, [name])
            elif now - max(state.checked_at, state.since) >= timeout and state.reading.status.is_failing:
                _abandon_incident(
                    db, incident, f"no update from its sender for {format_duration(timeout)}", now
                )
                states.delete_states(db, [name])
            elif (confirmation := _apply_state(db, state, incident, now).confirmation) != state.confirmation:
                states.save_states(db, [state.with_confirmation(confirmation)])


def _ingest_alert(
    db: Db, alert: ExternalAlert, now: datetime, sent_at: datetime | None
) -> tuple[str, Incident | None]:
    previous = states.get_states(db, [alert.name]).get(alert.name)
    incident = incidents.get_latest(db, alert.name)
    reading, is_new_occurrence = alert.reading, False
    if starts_at := alert.starts_at:
        previous_start = payloads.parse_start_time(previous and previous.reading.data.get(_STARTS_AT))
        is_new_occurrence = previous_start is not None and starts_at > previous_start
        # A late duplicate must not move the start back, unless the stored start is in the future.
        if previous_start and starts_at < previous_start <= now:
            starts_at = previous_start
        reading = reading.model_copy(update={"data": reading.data | {_STARTS_AT: starts_at.isoformat()}})
    if is_new_occurrence and incident and incident.is_open:
        # Alertmanager sends no resolution for a silenced alert, so only the start time reveals it.
        _abandon_incident(db, incident, "its sender reports that the alert has started again", now)
        previous = incident = None
    state = CheckState(
        name=alert.name,
        type=EXTERNAL_TYPE,
        every=MINUTE,
        reading=reading,
        checked_at=min(sent_at or now, now),
        since=previous.since if previous and previous.reading.status is alert.reading.status else now,
    ).with_confirmation(previous and previous.confirmation)
    if previous and sent_at and sent_at < previous.checked_at <= now:
        is_notified = incident and (incident.closed_at or now) >= sent_at
        if is_notified or not alert.reading.status.is_failing:
            return "outdated", incident
        # The recovery arrived before this failure. Notify of both, in their original order.
        result = _apply_state(db, state, incident, now)
        state, incident = previous.with_confirmation(result.confirmation), result.incident
    result = _apply_state(db, state, incident, now)
    states.save_states(db, [state.with_confirmation(result.confirmation)])
    return result.transition or "unchanged", result.incident


def _abandon_incident(db: Db, incident: Incident, reason: str, now: datetime) -> None:
    """Close `incident` without a recovery notification."""
    incidents.save_incident(db, incident.model_copy(update={"closed_at": now}))
    text = f"The incident was closed: {reason}."
    events.add_event(db, "incident.abandoned", incident.check, text, now, incident_id=incident.id)


def _apply_state(db: Db, state: CheckState, incident: Incident | None, now: datetime) -> TransitionResult:
    """Advance `incident` without waiting for re-probes, because the sender has confirmed the state."""
    state = state.model_copy(update={"checked_at": now})
    result = advance_incident(state, incident)
    while result.confirmation.unconfirmed and not result.transition:
        result = advance_incident(state.with_confirmation(result.confirmation), result.incident)
    if result.incident and result.incident != incident:
        incident = incidents.save_incident(db, result.incident)
    if result.reason:
        events.add_event(db, "check.unconfirmed", state.name, result.reason, now, status=state.reading.status)
    if result.transition and incident:
        alerts.add_alert(db, build_alert(result.transition, incident, state))
    if result.confirmation.unconfirmed:  # a failure with another cause has closed the incident
        return _apply_state(db, state.with_confirmation(result.confirmation), incident, now)
    return TransitionResult(result.confirmation, incident, result.transition)


def _report_problem(db: Db, kind: str, text: str, now: datetime) -> None:
    """Report `text`, limited to one alert per day and one event per minute for each `kind`."""
    alerts.add_internal_alert(db, f"{INTAKE}/{kind}/{now:%F}", text, now)
    if not events.find_events(db, types=[f"{INTAKE}.{kind}"], since=now - MINUTE, last=1):
        events.add_event(db, f"{INTAKE}.{kind}", INTAKE, text, now)

"""Applies probe results to incidents. Routine healthy results are buffered and stored in batches."""

from collections.abc import Collection, Sequence
from datetime import datetime

from ...models.alert_formatting import format_summary
from ...models.alerts.alert import Alert
from ...models.checks.readings import Status
from ...models.incidents.incident import (
    CheckState,
    ConfirmationState,
    Incident,
    PendingTransition,
    Transition,
)
from ...models.incidents.transitions import TransitionResult, advance_incident
from ...models.intake.settings import EXTERNAL_TYPE
from ...store import Db, alerts, events, incidents
from ...store.checks import states
from ...store.metrics import detectors
from ..runtime.context import Runtime
from . import conditional_tasks
from .history import HistoryBuffer
from .probe import ProbeResult


class IncidentRecorder:
    """Not thread-safe: the caller must serialize access."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unsaved: set[str] = set()
        self._history = HistoryBuffer(runtime)
        self._probed_checks: set[str] = set()
        self._reported_errors: set[tuple[str, str]] = set()
        with runtime.store.read_transaction() as db:
            # Readings from before a restart may be days old, so they do not count towards a confirmation.
            self.states = {
                name: state.with_confirmation(None) for name, state in states.get_states(db).items()
            }
            self._refresh_cache(db)

    def record_results(self, results: Sequence[ProbeResult]) -> list[tuple[ProbeResult, TransitionResult]]:
        """Record `results` atomically. After an exception, the call can be retried with the same results."""
        changed: dict[str, CheckState] = {}
        non_routine = {result.name for result in results if not self._is_routine(result)}
        if not non_routine:
            outcomes = [self._advance_state(result, None, changed) for result in results]
        else:
            with self._runtime.store.write_transaction() as db:
                # This transaction blocks all other writers, so only a state change issues its own query.
                latest = incidents.get_latest_by_check(db, non_routine)
                outcomes = [
                    self._apply_result(db, item, latest, changed)
                    if item.name in non_routine
                    else self._advance_state(item, None, changed)
                    for item in results
                ]
                states.save_states(db, changed.values())
                self._refresh_cache(db)
        self.states |= changed
        self._unsaved |= changed.keys()
        self._probed_checks |= changed.keys()
        for result in results:
            self._history.add_result(result)
        return list(zip(results, outcomes, strict=True))

    def flush_states(self, *, include_open: bool = True) -> None:
        """Store the buffered states and history. See `HistoryBuffer.write_pending` for `include_open`."""
        if self._unsaved or include_open:
            with self._runtime.store.write_transaction() as db:
                states.save_states(db, (self.states[name] for name in self._unsaved))
                self._history.write_pending(db, include_open=include_open)
                self._refresh_cache(db)
            self._unsaved.clear()
            self._history.clear_written()

    def prune_checks(self, names: Collection[str], now: datetime) -> None:
        """Delete the state of the checks that are not in `names`, and close their incidents."""
        self.flush_states()
        with self._runtime.store.write_transaction() as db:
            names = {*names, *states.list_names(db, EXTERNAL_TYPE)}
            removed = [name for name in self.states if name not in names]
            states.delete_states(db, removed)
            detectors.delete_trackers(db, removed)
            for name in removed:
                states.FIRED_TASKS.delete(db, name)
            for incident in incidents.list_open(db):
                if incident.check in names:
                    continue
                incidents.save_incident(db, incident.model_copy(update={"closed_at": now}))
                unsent = [alert.id for alert in alerts.list_pending(db) if alert.incident_id == incident.id]
                alerts.mark_processed(db, unsent, now, "the check was removed")
                text = "The incident was closed, because the check is no longer configured."
                events.add_event(db, "incident.abandoned", incident.check, text, now, incident_id=incident.id)
        for name in removed:
            del self.states[name]

    def _refresh_cache(self, db: Db) -> None:
        self._fired_checks = set(states.FIRED_TASKS.get_all(db))
        self._active_checks = self._fired_checks.union(incidents.list_open_checks(db))

    def _is_routine(self, result: ProbeResult) -> bool:
        previous = self.states.get(result.name)
        return bool(
            previous
            and previous.reading.status is result.reading.status
            and not previous.confirmation.pending_transition
            and result.name in self._probed_checks
            and result.name not in self._active_checks
            and not (result.reading.status.is_failing or result.prompts)
            and all((task, result.name) in self._reported_errors for task in result.condition_errors)
        )

    def _advance_state(
        self, result: ProbeResult, incident: Incident | None, changed: dict[str, CheckState]
    ) -> TransitionResult:
        previous = changed.get(result.name) or self.states.get(result.name)
        is_unchanged = previous and previous.reading.status is result.reading.status
        confirmation = previous.confirmation if previous else ConfirmationState()
        if confirmation.required_count != result.confirmations:
            confirmation = confirmation.model_copy(update={"required_count": result.confirmations})
        state = CheckState(
            name=result.name,
            type=result.check.type,
            every=result.check.interval,
            reading=result.reading,
            checked_at=result.at,
            since=previous.since if previous and is_unchanged else result.at,
        ).with_confirmation(confirmation)
        effective = state
        if result.check.raises_own_alerts and not result.is_outage:
            passing = result.reading.model_copy(update={"status": Status.OK})
            effective = state.model_copy(update={"reading": passing})
        outcome = advance_incident(effective, incident)
        changed[result.name] = state.with_confirmation(outcome.confirmation)
        return outcome

    def _apply_result(
        self, db: Db, result: ProbeResult, latest: dict[str, Incident], changed: dict[str, CheckState]
    ) -> TransitionResult:
        name, reading, now = result.name, result.reading, result.at
        previous = changed.get(name) or self.states.get(name)
        incident = latest.get(name)
        outcome = self._advance_state(result, incident, changed)
        if outcome.incident and outcome.incident != incident:
            incident = latest[name] = incidents.save_incident(db, outcome.incident)

        if outcome.reason and not (incident and incident.is_open and incident.flapping):
            events.add_event(db, "check.unconfirmed", name, outcome.reason, now, status=reading.status)
        warned = previous and previous.reading.status is Status.WARN
        if reading.status is Status.WARN and not warned and not result.check.raises_own_alerts:
            text = f"Warning (no notification is sent): {reading.headline}"
            data = reading.model_dump(include={"message", "cause"})
            events.add_event(db, "check.warned", name, text, now, **data)
        for task, error in result.condition_errors.items():
            if (task, name) not in self._reported_errors:
                conditional_tasks.report_condition_error(db, task, name, error, now)
                self._reported_errors.add((task, name))

        alert = None
        if outcome.transition and incident:
            alert = build_alert(outcome.transition, incident, changed[name])
        if result.prompts:
            self._fired_checks.add(name)
        is_unconfirmed = outcome.confirmation.unconfirmed is PendingTransition.FAILURE
        if result.prompts is not None and not is_unconfirmed and name in self._fired_checks:
            tasks = self._runtime.resolved.conditional_tasks
            alert = conditional_tasks.apply_tasks(db, result, tasks, alert, incident)
        if alert:
            alerts.add_alert(db, alert)
        return outcome


def build_alert(transition: Transition, incident: Incident, state: CheckState) -> Alert:
    is_new_failure = transition in (Transition.OPENED, Transition.REOPENED, Transition.WORSENED)
    return Alert(
        key=f"incident/{incident.id}/{incident.transitions}/{transition}",
        check=incident.check,
        transition=transition,
        severity=state.reading.status if transition is Transition.REMINDER else incident.severity,
        summary=format_summary(transition, incident, state),
        raised_at=state.checked_at,
        incident_id=incident.id,
        cause=incident.cause,
        needs_diagnosis=is_new_failure and state.reading.status is not Status.UNKNOWN,
    )

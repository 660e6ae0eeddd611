"""Decides which pending alerts are sent, suppressed, deferred or dropped."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from .alerts.alert import SELF_CHECK_NAME, Alert
from .checks.readings import Status, get_worst_status
from .common.times import MINUTE, SECOND
from .config.settings import Config
from .incidents.incident import CheckState, Incident, PendingTransition, Transition
from .relations import CheckRelations

BATCH_WINDOW = SECOND
"""Alerts raised within this interval share a notification."""
MAX_BATCH_DELAY = 12 * SECOND
"""The maximum time that a batch waits for other checks' unconfirmed transitions."""
_GRACE_PERIOD = 30 * SECOND
_PENDING_TRANSITION_TTL = 2 * MINUTE
_LOG_GRACE_PERIOD = 5 * MINUTE
"""A log's error rate is an average, so it stays high for a time after the errors have stopped."""


class HoldReason(StrEnum):
    MAINTENANCE = "maintenance"
    SNOOZE = "snoozed"
    DEPENDENCY = "depends on"
    MEMBER = "member of incident"
    QUIET_HOURS = "quiet hours"


@dataclass(frozen=True)
class TriageContext:
    now: datetime
    config: Config
    relations: CheckRelations
    states: Mapping[str, CheckState] = field(default_factory=dict[str, CheckState])
    """Includes at least the checks that are failing or have a pending transition."""
    incidents: Mapping[str, Incident] = field(default_factory=dict[str, Incident])
    """Each check's latest incident, if it is open or recently closed."""
    snoozes: Mapping[str, datetime] = field(default_factory=dict[str, datetime])
    """Checks that were snoozed while they had no incident."""

    @cached_property
    def lead_ids(self) -> set[int]:
        """The ids of the incidents that have an open member."""
        return {item.lead_id for item in self.incidents.values() if item.lead_id and item.is_open}

    @cached_property
    def quiet_hours_end(self) -> datetime | None:
        quiet_hours = self.config.quiet_hours
        return quiet_hours and quiet_hours.get_end_time(self.now, self.config.timezone)

    @cached_property
    def _incidents_by_id(self) -> dict[int | None, Incident]:
        return {incident.id: incident for incident in self.incidents.values()}

    def get_incident(self, alert: Alert) -> Incident | None:
        return self._incidents_by_id.get(alert.incident_id)

    def get_lead(self, incident: Incident) -> Incident | None:
        return self._incidents_by_id.get(incident.lead_id)

    def is_failing(self, check: str) -> bool:
        """Return whether the latest reading of `check` is a failure other than `unknown`."""
        state = self.states.get(check)
        return bool(state and state.reading.status in (Status.ERROR, Status.CRITICAL))

    def is_log(self, check: str) -> bool:
        return check in self.states and self.states[check].type == "log"

    def is_silenced(self, incident: Incident) -> bool:
        """Return whether a snooze or a maintenance window suppresses the reminders of `incident`."""
        snooze_ends = (incident.snoozed_until, self.snoozes.get(incident.check))
        is_snoozed = any(until and until > self.now for until in snooze_ends)
        return is_snoozed or bool(self.config.find_maintenance(incident.check, self.now))

    def get_pending_transition(self, check: str) -> PendingTransition:
        state = self.states.get(check)
        if state and self.now - state.checked_at < _PENDING_TRANSITION_TTL:
            return state.confirmation.unconfirmed
        return PendingTransition.NONE


@dataclass
class TriagePlan:
    to_send: list[Alert] = field(default_factory=list[Alert])
    """Sorted with dependencies before dependents, then by descending severity."""
    to_hold: list[tuple[Alert, str]] = field(default_factory=list[tuple[Alert, str]])
    to_drop: list[tuple[Alert, str]] = field(default_factory=list[tuple[Alert, str]])
    to_join: list[tuple[Alert, Incident]] = field(default_factory=list[tuple[Alert, Incident]])
    """Each alert that is reported as part of another check's incident, with that lead incident."""

    @property
    def has_changes(self) -> bool:
        has_new_holds = any(alert.hold_reason != reason for alert, reason in self.to_hold)
        return bool(self.to_send or self.to_drop or self.to_join or has_new_holds)

    def without_ready_alerts(self) -> TriagePlan:
        """Return the part of the plan that applies while the other alerts wait for their batch."""
        joining_ids = {alert.id for alert, _ in self.to_join}
        to_hold = [(alert, reason) for alert, reason in self.to_hold if alert.id not in joining_ids]
        return replace(self, to_send=[], to_join=[], to_hold=to_hold)


def build_plan(pending_alerts: Sequence[Alert], context: TriageContext) -> TriagePlan:
    plan = TriagePlan()
    groups = [_drop_outdated(group, context, plan) for group in _group_by_incident(pending_alerts)]
    groups = [group for group in groups if group]
    # A parent takes the highest severity that it suppresses, or quiet hours could defer a critical dependent.
    severities: dict[str, Status] = {}
    for *_, last in groups:
        reason = _get_hold_reason(last, context)
        severities[reason] = get_worst_status(last.severity, severities.get(reason, Status.OK))
    for group in groups:
        last = group[-1]
        if severity := severities.get(f"{HoldReason.DEPENDENCY} {last.check}"):
            group[-1] = last.model_copy(update={"severity": get_worst_status(last.severity, severity)})
        # A lead's reminder covers its members, so it takes their highest severity too.
        lead = context.get_incident(last) if last.transition is Transition.REMINDER else None
        if lead and (severity := severities.get(format_member_reason(lead))):
            group[-1] = last.model_copy(update={"severity": get_worst_status(group[-1].severity, severity)})
        # The grace period after a lead's recovery depends on the hold reason, which a new alert lacks.
        latest = group[-1].model_copy(update={"hold_reason": last.hold_reason or group[0].hold_reason})
        if reason := _get_hold_reason(latest, context):
            plan.to_hold += [(alert, reason) for alert in group]
        else:
            plan.to_send += group
    plan.to_send.sort(key=lambda alert: _get_sort_key(alert, context))
    return plan


def is_suppressed(alert: Alert) -> bool:
    """Return whether `alert` is dropped if it recovers while held. Quiet hours only defer an alert."""
    return bool(alert.hold_reason) and not alert.hold_reason.startswith(HoldReason.QUIET_HOURS)


def format_member_reason(lead: Incident) -> str:
    return f"{HoldReason.MEMBER} #{lead.id} of {lead.check}"


def _group_by_incident(pending_alerts: Sequence[Alert]) -> Iterator[list[Alert]]:
    """Group the alerts of each incident, so that they are sent in order."""
    by_incident: dict[int, list[Alert]] = {}
    for alert in pending_alerts:
        if alert.incident_id is None:
            yield [alert]
        else:
            by_incident.setdefault(alert.incident_id, []).append(alert)
    yield from by_incident.values()


def _drop_outdated(group: list[Alert], context: TriageContext, plan: TriagePlan) -> list[Alert]:
    first, last = group[0], group[-1]
    if last.transition is Transition.RECOVERED and first.starts_failure and is_suppressed(first):
        reason = f"it recovered while suppressed ({first.hold_reason})"
        plan.to_drop += [(alert, reason) for alert in group]
        return []
    incident = context.incidents.get(last.check)
    kept_alerts: list[Alert] = []
    for alert in group:
        if alert.transition is not Transition.REMINDER:
            kept_alerts.append(alert)
        elif kept_alerts or alert is not last:
            plan.to_drop.append((alert, "another alert of the incident supersedes this reminder"))
        elif incident and incident.acked_at:
            plan.to_drop.append((alert, "the incident was acknowledged"))
        else:
            kept_alerts.append(alert)
    return kept_alerts


def _get_hold_reason(alert: Alert, context: TriageContext) -> str:
    now, config = context.now, context.config
    if alert.transition is not Transition.RECOVERED and alert.check != SELF_CHECK_NAME:
        if window := config.find_maintenance(alert.check, now):
            return f"{HoldReason.MAINTENANCE} {window}"
        incident = context.incidents.get(alert.check) if alert.incident_id else None
        for until in (context.snoozes.get(alert.check), incident and incident.snoozed_until):
            if until and until > now:
                return f"{HoldReason.SNOOZE} until {until.astimezone(config.timezone):%Y-%m-%d %H:%M}"
        if reason := _get_relation_reason(alert, context):
            return reason
        state = context.states.get(alert.check)
        is_recovering = state and state.confirmation.pending_transition is PendingTransition.RECOVERY
        if incident and is_recovering and is_suppressed(alert):
            return alert.hold_reason  # dropped once the recovery is confirmed
    if (quiet_hours_end := context.quiet_hours_end) and alert.severity is not Status.CRITICAL:
        return f"{HoldReason.QUIET_HOURS} until {quiet_hours_end.astimezone(config.timezone):%H:%M}"
    return ""


def _get_relation_reason(alert: Alert, context: TriageContext) -> str:
    """Return the dependency or the lead incident whose notifications cover `alert`, as a hold reason."""
    incident = context.get_incident(alert)
    lead = incident and context.get_lead(incident)
    needs_reminder = incident and incident.reminders and not incident.acked_at
    if lead and lead.acked_at and needs_reminder:
        return ""  # it joined after the acknowledgement
    # A lead notifies for its members, which may include its own dependencies.
    if alert.incident_id not in context.lead_ids:
        for parent in reversed(context.relations.get_dependencies(alert.check)):
            if _is_possible_cause(parent, alert, context):
                return f"{HoldReason.DEPENDENCY} {parent}"
    if not lead or (needs_reminder and context.is_silenced(lead)):
        return ""
    return format_member_reason(lead) if _is_possible_cause(lead.check, alert, context) else ""


def _is_possible_cause(parent: str, alert: Alert, context: TriageContext) -> bool:
    if context.get_pending_transition(parent):
        return True
    incident, state = context.incidents.get(parent), context.states.get(parent)
    if incident and state and state.reading.status.is_failing:
        # A parent with the status `unknown` does not explain its dependents' failures.
        return incident.is_open and state.reading.status is not Status.UNKNOWN
    if not incident or not alert.hold_reason.startswith((HoldReason.DEPENDENCY, HoldReason.MEMBER)):
        return False
    # The parent has recovered. Its dependents get a grace period and one more probe.
    recovered_at = (state.confirmation.started_at if state else None) or incident.notified_at
    if alert.lead_id and context.is_log(alert.check):
        return context.now - recovered_at < _LOG_GRACE_PERIOD
    child = context.states.get(alert.check)
    was_probed_since = not child or child.checked_at >= recovered_at + min(child.every, _GRACE_PERIOD)
    return not was_probed_since and context.now - recovered_at < _PENDING_TRANSITION_TTL


def should_wait_for_batch(plan: TriagePlan, context: TriageContext, awaited_checks: Collection[str]) -> bool:
    """Return whether more alerts of the same outage are likely to follow within `MAX_BATCH_DELAY`."""
    if not (ready_alerts := plan.to_send or [alert for alert, _ in plan.to_join]):
        return False
    ages = [context.now - alert.raised_at for alert in ready_alerts]
    # A negative age means that the clock was set back, which must not delay alerts.
    if max(ages) >= MAX_BATCH_DELAY or min(ages) < -BATCH_WINDOW:
        return False
    pending = {context.get_pending_transition(check) for check in context.states}
    directions = {
        PendingTransition.RECOVERY if alert.transition is Transition.RECOVERED else PendingTransition.FAILURE
        for alert in ready_alerts
    }
    get_component_id = context.relations.get_component_id
    components = {get_component_id(alert.check) for alert in ready_alerts if alert.needs_evidence}
    awaits_probe = any(get_component_id(check) in components for check in awaited_checks)
    return min(ages) < BATCH_WINDOW or bool(directions & pending) or awaits_probe


def _get_sort_key(alert: Alert, context: TriageContext) -> tuple[bool, int, int, int]:
    is_recovery = alert.transition is Transition.RECOVERED
    return is_recovery, len(context.relations.get_dependencies(alert.check)), -alert.severity.rank, alert.id

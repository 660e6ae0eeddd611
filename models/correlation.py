"""Decides which alerts join the incident of a related check instead of causing their own notification."""

from collections.abc import Sequence
from dataclasses import replace

from .alerts.alert import Alert
from .checks.readings import Status
from .common.times import HOUR
from .incidents.incident import Incident, Transition
from .triage import HoldReason, TriageContext, TriagePlan, format_member_reason

JOIN_WINDOW = HOUR
"""A failure that starts this long after an incident was notified is another outage."""


def join_related_alerts(
    plan: TriagePlan, context: TriageContext, unplanned_alerts: Sequence[Alert] = ()
) -> TriagePlan:
    """Return `plan` with the alerts that have a lead incident moved to `to_join`.

    A member's alert also stays in `to_hold`, so that it is sent if it still fails after the lead. A log
    error does not, because it has no recovery. `unplanned_alerts` are pending but not in `plan`, so the
    incidents that they start have no notification to join yet.
    """
    selector = _LeadSelector(plan, context, unplanned_alerts)
    result = replace(plan, to_send=[], to_hold=[], to_join=[])
    for alert, reason in [*((alert, "") for alert in plan.to_send), *plan.to_hold]:
        lead = selector.select_lead(alert, reason)
        if lead and lead.id != alert.lead_id:
            result.to_join.append((alert, lead))
            if not alert.incident_id:
                continue
            reason = reason if reason.startswith(HoldReason.DEPENDENCY) else format_member_reason(lead)
        if reason:
            result.to_hold.append((alert, reason))
        else:
            result.to_send.append(alert)
    return result


class _LeadSelector:
    def __init__(self, plan: TriagePlan, context: TriageContext, unplanned_alerts: Sequence[Alert]) -> None:
        self._context = context
        held = [alert for alert, _ in plan.to_hold]
        self._unnotified_ids = {
            alert.incident_id for alert in (*held, *unplanned_alerts) if alert.starts_failure
        }
        self._starting_ids = {alert.incident_id for alert in plan.to_send if alert.starts_failure}
        self._critical_ids = {
            alert.lead_id or alert.incident_id
            for alert in (*plan.to_send, *held)
            if alert.severity is Status.CRITICAL
        }
        self._joined: dict[int, Incident] = {}
        """The lead that each incident joins in this plan."""
        self._leads: dict[str, list[Incident]] = {}
        """The incidents that can be joined, by component, in order of preference."""
        for incident in sorted(filter(self._can_lead, context.incidents.values()), key=self._get_sort_key):
            self._leads.setdefault(context.relations.get_component_id(incident.check), []).append(incident)

    def select_lead(self, alert: Alert, hold_reason: str) -> Incident | None:
        context, incident = self._context, self._context.get_incident(alert)
        if incident:
            is_new = incident.id in self._starting_ids or incident.id in self._unnotified_ids
            if not (incident.is_open and is_new) or alert.transition is Transition.REMINDER:
                return None
        elif alert.incident_id or not alert.is_log_error:
            return None

        if hold_reason.startswith(HoldReason.MEMBER):
            lead = incident and context.get_lead(incident)
        elif hold_reason.startswith(HoldReason.DEPENDENCY):
            lead = self._find_parent_lead(hold_reason.removeprefix(f"{HoldReason.DEPENDENCY} "))
        elif not hold_reason or hold_reason.startswith(HoldReason.QUIET_HOURS):
            lead = self._find_related_lead(alert, incident)
        else:
            return None
        if not lead or not lead.is_open or self._must_stay_pending(alert, lead):
            return None
        if incident:
            self._joined[incident.id] = lead
        return lead

    def _must_stay_pending(self, alert: Alert, lead: Incident) -> bool:
        """Return whether joining would skip a task's prompt or channel, or notify in quiet hours."""
        if alert.channel or (alert.prompt and lead.id not in self._starting_ids):
            return True
        is_critical = Status.CRITICAL in (alert.severity, lead.severity) or lead.id in self._critical_ids
        return bool(self._context.quiet_hours_end) and not is_critical

    def _find_parent_lead(self, parent: str) -> Incident | None:
        if not (incident := self._context.incidents.get(parent)):
            return None
        if lead := self._joined.get(incident.id):
            return lead
        lead = incident if incident.id in self._starting_ids else self._context.get_lead(incident) or incident
        return None if lead.id in self._unnotified_ids else lead

    def _find_related_lead(self, alert: Alert, incident: Incident | None) -> Incident | None:
        if incident and incident.id in self._context.lead_ids:
            return None
        for lead in self._leads.get(self._context.relations.get_component_id(alert.check), ()):
            if incident and lead.id == incident.id:
                return None
            # Errors that are read during a recovery were logged during the outage.
            is_recovering = not incident and self._context.get_pending_transition(lead.check)
            if lead.id not in self._joined and (self._context.is_failing(lead.check) or is_recovering):
                return None if lead.id == alert.lead_id else lead
        return None

    def _can_lead(self, incident: Incident) -> bool:
        context = self._context
        if not incident.is_open or incident.id in self._unnotified_ids or context.is_silenced(incident):
            return False
        is_recent = not incident.reminders and context.now - incident.notified_at < JOIN_WINDOW
        return incident.id in self._starting_ids or (is_recent and not incident.lead_id)

    def _get_sort_key(self, incident: Incident) -> tuple[bool, bool, int, int, int]:
        """Prefer an incident that is already notified, then a dependency. A log's error rate is a symptom."""
        context = self._context
        depth = len(context.relations.get_dependencies(incident.check))
        is_starting = incident.id in self._starting_ids
        return is_starting, context.is_log(incident.check), depth, -incident.severity.rank, incident.id

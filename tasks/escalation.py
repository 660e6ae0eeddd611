"""Starts, cancels and fires the timers that send unacknowledged incidents to escalation channels."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..models.alert_batch import AlertBatch
from ..models.alerts.alert import Alert
from ..models.checks.readings import Status
from ..models.common.times import format_duration
from ..models.escalation import EscalationAction, EscalationTimer, decide_escalations
from ..models.incidents.incident import Incident, Transition
from ..models.notifications.notification import MessageSection
from ..models.triage import TriageContext
from ..store import Db, alerts, events, incidents
from ..store.incidents import ESCALATION_TIMERS, INCIDENT_EVIDENCE
from ..store.notifications import outbox
from .alert_notifications import BatchNotifier
from .runtime.context import Runtime


def start_timers(db: Db, notified_alerts: Iterable[Alert], context: TriageContext) -> None:
    """Start a timer for each incident and matching channel, unless one runs or the channel is notified."""
    if not context.config.has_escalation:
        return
    for alert in notified_alerts:
        incident = context.get_incident(alert)
        if not incident or not incident.is_open or incident.acked_at:
            continue
        if alert.starts_failure and _has_acknowledged_lead(db, incident):
            continue  # it only edited the lead's post; its own notification or reminder starts the timer
        thread_roots = outbox.get_thread_roots(db, [incident.id])
        for channel, route in context.config.routes.items():
            key = f"{incident.id}/{channel}"
            is_needed = (incident.id, channel) not in thread_roots and not ESCALATION_TIMERS.get(db, key)
            if is_needed and route.matches_escalation(incident.check, incident.severity):
                ESCALATION_TIMERS.put(db, key, context.now)


def _has_acknowledged_lead(db: Db, incident: Incident) -> bool:
    """Return whether `incident` is a member of an acknowledged incident of at least its severity."""
    stored = incidents.get_incident(db, incident.id)  # `incident` was read before it joined
    lead = incidents.get_incident(db, stored.lead_id) if stored and stored.lead_id else None
    return bool(lead and lead.acked_at and lead.severity.rank >= incident.severity.rank)


def list_timers(db: Db) -> list[EscalationTimer]:
    """Return the timers, oldest incident first."""
    timers: list[EscalationTimer] = []
    for key, started_at in ESCALATION_TIMERS.get_all(db).items():
        incident_id, _, channel = key.partition("/")
        if incident := incidents.get_incident(db, int(incident_id)):
            is_notified = (incident.id, channel) in outbox.get_thread_roots(db, [incident.id])
            timers.append(EscalationTimer(incident, channel, started_at, is_notified))
    return sorted(timers, key=lambda timer: (timer.incident.id, timer.channel))


def process_due_timers(db: Db, runtime: Runtime, context: TriageContext) -> None:
    """Delete the timers that are cancelled or due. Each channel gets one notification for the due ones."""
    due_timers: dict[str, list[EscalationTimer]] = defaultdict(list)
    for timer, (action, reason) in decide_escalations(list_timers(db), context):
        if action is EscalationAction.WAIT:
            continue
        incident, channel = timer.incident, timer.channel
        ESCALATION_TIMERS.delete(db, f"{incident.id}/{channel}")
        event_type, outcome = "incident.escalation_cancelled", "does not escalate"
        if action is EscalationAction.SEND:
            event_type, outcome = "incident.escalated", "escalates"
            due_timers[channel].append(timer)
        text = f"Incident #{incident.id} of {incident.check} {outcome} to {channel}: {reason}."
        data = {"incident_id": incident.id, "channel": channel}
        events.add_event(db, event_type, (incident.check, channel), text, context.now, **data)
    for channel, timers in due_timers.items():
        host = runtime.get_host(timers[0].incident.check) or runtime.host or socket.gethostname()
        BatchNotifier(db, _build_batch(db, host, timers, context), context).enqueue_escalation(channel)


def _build_batch(db: Db, host: str, timers: Sequence[EscalationTimer], context: TriageContext) -> AlertBatch:
    """Describe the incidents' current state. A member follows its lead, which notifies the recovery."""
    channel, batch = timers[0].channel, AlertBatch(host)
    group: dict[int, tuple[Incident, EscalationTimer]] = {}
    for timer in timers:
        lead = context.get_lead(timer.incident)
        is_active = lead and lead.is_open and not lead.acked_at and not context.is_silenced(lead)
        if lead and is_active and context.config.is_visible_on_channel(channel, lead.check):
            group.setdefault(lead.id, (lead, timer))
        group[timer.incident.id] = timer.incident, timer
    alert_ids = {alert.incident_id: alert.id for alert in alerts.list_for_incidents(db, group.keys())}
    for incident, timer in group.values():
        age = format_duration(context.now - timer.started_at)
        alert = Alert(
            id=alert_ids.get(incident.id, 0),
            key=f"escalation/{incident.id}/{channel}/{timer.started_at.isoformat()}",
            check=incident.check,
            transition=Transition.OPENED,
            severity=incident.severity,
            summary=f"{incident.message}\nEscalated: nobody acknowledged it for {age}.",
            raised_at=context.now,
            incident_id=incident.id,
        )
        batch.alerts.append(alert)
    first_incident = next(iter(group.values()))[0]
    batch.evidence = INCIDENT_EVIDENCE.get(db, str(first_incident.id))
    if not context.config.routes[channel].is_peer:  # a diagnosis may quote a check that a peer cannot see
        batch.diagnosis = _find_diagnosis(db, first_incident)
    return batch


def _find_diagnosis(db: Db, incident: Incident) -> MessageSection | None:
    """Return the incident's latest diagnosis. A reused one is recorded only as an event."""
    types = ["brain.answered", "brain.reused"]
    for event in events.find_events(db, about=incident.check, types=types, since=incident.opened_at, last=1):
        if text := event.data.get("diagnosis"):
            suffix = f" (reused from {day})" if (day := event.data.get("from")) else ""
            return MessageSection(heading=f"Diagnosis{suffix}", text=text)
    return None


def explain_escalation(db: Db, name: str, context: TriageContext) -> Iterator[str]:
    """Yield the pending escalations of the check or channel `name`, and a channel's rule."""
    if (route := context.config.routes.get(name)) and route.escalate_after:
        yield (
            f"{name} receives only incidents of severity {route.severity or Status.CRITICAL} or higher "
            f"that nobody acknowledged for {format_duration(route.escalate_after)}."
        )
    for timer, (action, reason) in decide_escalations(list_timers(db), context):
        incident = timer.incident
        if name in (incident.check, timer.channel):
            outcome = {
                EscalationAction.WAIT: f"escalates to {timer.channel} {reason}",
                EscalationAction.SEND: f"is due to escalate to {timer.channel}: {reason}",
                EscalationAction.CANCEL: f"does not escalate to {timer.channel}: {reason}",
            }
            yield f"Incident #{incident.id} of {incident.check} {outcome[action]}."

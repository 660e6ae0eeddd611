"""Decides when an unacknowledged incident is sent to a channel that has `escalate_after`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from .checks.readings import Status
from .common.times import format_duration
from .incidents.incident import Incident
from .triage import TriageContext


class EscalationTimer(NamedTuple):
    incident: Incident
    channel: str
    started_at: datetime
    is_channel_notified: bool = False
    """Whether the channel already has the incident, as through failover or a related incident."""

    @property
    def group_key(self) -> tuple[int, str]:
        return self.incident.lead_id or self.incident.id, self.channel


class EscalationAction(Enum):
    WAIT = auto()
    SEND = auto()
    CANCEL = auto()


class TimerDecision(NamedTuple):
    action: EscalationAction
    reason: str


def decide_escalations(
    timers: Sequence[EscalationTimer], context: TriageContext
) -> Iterator[tuple[EscalationTimer, TimerDecision]]:
    """Decide each timer. The incidents of one group escalate together, when the first is due."""
    decisions = [(timer, _decide_timer(timer, context)) for timer in timers]
    due_groups = {timer.group_key for timer, (action, _) in decisions if action is EscalationAction.SEND}
    for timer, decision in decisions:
        is_waiting = decision.action is EscalationAction.WAIT and not context.is_silenced(timer.incident)
        if is_waiting and timer.group_key in due_groups:
            decision = TimerDecision(EscalationAction.SEND, "a related incident escalates")
        yield timer, decision


def _decide_timer(timer: EscalationTimer, context: TriageContext) -> TimerDecision:
    incident, route = timer.incident, context.config.routes.get(timer.channel)
    if not (route and route.escalate_after and route.matches_escalation(incident.check, Status.CRITICAL)):
        return TimerDecision(EscalationAction.CANCEL, "the channel's configuration changed")
    if not incident.is_open:
        return TimerDecision(EscalationAction.CANCEL, "it was resolved")
    if incident.acked_at:
        return TimerDecision(EscalationAction.CANCEL, "it was acknowledged")
    if timer.is_channel_notified:
        return TimerDecision(EscalationAction.CANCEL, "that channel is already notified")
    age = context.now - timer.started_at
    if age < route.escalate_after:
        delay = format_duration(route.escalate_after - age)
        return TimerDecision(EscalationAction.WAIT, f"in {delay}, unless it is acknowledged")
    if context.is_silenced(incident):
        return TimerDecision(EscalationAction.WAIT, "when its snooze or maintenance window ends")
    state = context.states.get(incident.check)
    if state and not state.reading.status.is_failing:
        return TimerDecision(EscalationAction.WAIT, "if its check, which now passes, fails again")
    if context.quiet_hours_end and incident.severity is not Status.CRITICAL:
        return TimerDecision(EscalationAction.WAIT, "when quiet hours end")
    return TimerDecision(EscalationAction.SEND, f"nobody acknowledged it for {format_duration(age)}")

"""Turns pending alerts into notifications, with at most one diagnosis request per batch."""

import logging
import socket
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ..models.alert_batch import AlertBatch
from ..models.alert_formatting import format_heading
from ..models.alerts.alert import Alert
from ..models.common.text import format_exception
from ..models.common.times import MINUTE, get_utc_now
from ..models.correlation import join_related_alerts
from ..models.escalation import EscalationAction, decide_escalations
from ..models.evidence.candidates import RankedEvidence
from ..models.incidents.incident import Transition
from ..models.triage import HoldReason, TriageContext, TriagePlan, build_plan, should_wait_for_batch
from ..store import Db, alerts, events, incidents
from ..store.checks import states
from ..store.incidents import SNOOZED_UNTIL
from .alert_notifications import BatchNotifier
from .escalation import list_timers, process_due_timers, start_timers
from .runtime.context import Runtime
lazy from .evidence.collect import collect_evidence

POLL_INTERVAL_S, BATCHING_POLL_INTERVAL_S = 4.0, 0.25
MAX_SEPARATE_OUTAGES = 3
"""If a batch has more unrelated failures than this, they share one notification."""

logger = logging.getLogger(__name__)


class _BatchKey(NamedTuple):
    host: str
    """Where the diagnosis runs."""
    subject: str
    """A component of related checks, a module (for its feedback buttons), or "" for the rest."""


def run_triage(
    runtime: Runtime,
    now: datetime | None = None,
    *,
    wait_for_batch: bool = True,
    awaited_checks: Collection[str] = (),
) -> float:
    """Triage the pending alerts, and return the delay in seconds until the next run.

    `awaited_checks` have an extra probe in progress, for which the alerts of related checks wait.
    """
    now = now or get_utc_now()
    delay_s = _triage_pending_alerts(runtime, now, wait_for_batch, awaited_checks)
    if runtime.config.has_escalation:
        _escalate_incidents(runtime, now)
    return delay_s


def _escalate_incidents(runtime: Runtime, now: datetime) -> None:
    with runtime.store.read_transaction() as db:
        if not (timers := list_timers(db)):
            return
        context = load_triage_context(db, runtime, now)
    if any(action is not EscalationAction.WAIT for _, (action, _) in decide_escalations(timers, context)):
        with runtime.store.write_transaction() as db:
            process_due_timers(db, runtime, load_triage_context(db, runtime, now))


def _triage_pending_alerts(
    runtime: Runtime, now: datetime, wait_for_batch: bool, awaited_checks: Collection[str]
) -> float:
    with runtime.store.read_transaction() as db:
        if not (pending_alerts := alerts.list_pending(db)):
            return POLL_INTERVAL_S
        context = load_triage_context(db, runtime, now)
    plan = join_related_alerts(build_plan(pending_alerts, context), context)
    is_batching = wait_for_batch and should_wait_for_batch(plan, context, awaited_checks)
    plan = plan.without_ready_alerts() if is_batching else plan
    if plan.has_changes:
        batches = _select_batches_to_explain(_group_into_batches(runtime, plan))
        evidence = {key: _collect_batch_evidence(runtime, batch, context) for key, batch in batches.items()}
        with runtime.store.write_transaction() as db:
            context = load_triage_context(db, runtime, now)
            # An alert that arrived since has no evidence yet, so it is left for the next run.
            known_ids = {alert.id for alert in pending_alerts}
            current_alerts = alerts.list_pending(db)
            pending_alerts = [alert for alert in current_alerts if alert.id in known_ids]
            new_alerts = [alert for alert in current_alerts if alert.id not in known_ids]
            plan = join_related_alerts(build_plan(pending_alerts, context), context, new_alerts)
            plan = plan.without_ready_alerts() if is_batching else plan
            _apply_holds_and_drops(db, plan, context)
            for key, batch in _group_into_batches(runtime, plan).items():
                BatchNotifier(db, replace(batch, evidence=evidence.get(key)), context).enqueue_batch()
                start_timers(db, [*batch.alerts, *batch.joined_alerts], context)
    return BATCHING_POLL_INTERVAL_S if is_batching else POLL_INTERVAL_S


def load_triage_context(db: Db, runtime: Runtime, now: datetime) -> TriageContext:
    recent_incidents = incidents.list_open_or_notified(db, now - 10 * MINUTE)
    return TriageContext(
        now=now,
        config=runtime.config,
        relations=runtime.resolved.relations,
        states=states.get_failing_or_pending(db),
        incidents={incident.check: incident for incident in recent_incidents},
        snoozes=SNOOZED_UNTIL.get_all(db),
    )


def _apply_holds_and_drops(db: Db, plan: TriagePlan, context: TriageContext) -> None:
    now = context.now
    for alert, reason in plan.to_hold:
        if alert.hold_reason != reason:
            alerts.set_hold_reason(db, [alert.id], reason)
            action = "deferred" if reason.startswith(HoldReason.QUIET_HOURS) else "suppressed"
            text = f'"{format_heading(alert)}" is {action}: {reason}.'
            events.add_event(db, "alert.held", alert.check, text, now, alert=alert.id, reason=reason)
    for alert, reason in plan.to_drop:
        alerts.mark_processed(db, [alert.id], now, reason)
        text = f'"{format_heading(alert)}" was not sent: {reason}.'
        events.add_event(db, "alert.dropped", alert.check, text, now, alert=alert.id, reason=reason)
    forwarded_transitions = (Transition.REMINDER, Transition.RECOVERED)
    if dropped := [alert for alert, _ in plan.to_drop if alert.transition in forwarded_transitions]:
        BatchNotifier(db, AlertBatch(socket.gethostname(), dropped), context).forward_member_alerts()


def _group_into_batches(runtime: Runtime, plan: TriagePlan) -> dict[_BatchKey, AlertBatch]:
    """Give each outage its own batch, except in a storm and at the end of quiet hours."""
    relations, checks = runtime.resolved.relations, runtime.resolved.checks
    outages = {
        relations.get_component_id(alert.check)
        for alert in plan.to_send
        if alert.needs_evidence
        and alert.check in checks
        and not alert.hold_reason.startswith(HoldReason.QUIET_HOURS)
    }
    if not 1 < len(outages) <= MAX_SEPARATE_OUTAGES:
        outages.clear()
    late_outages = {relations.get_component_id(lead.check) for _, lead in plan.to_join} - {
        relations.get_component_id(alert.check) for alert in plan.to_send
    }
    batches: dict[_BatchKey, AlertBatch] = {}

    def get_batch(check: str, *, is_module: bool = False) -> AlertBatch:
        host = runtime.get_host(check) or runtime.host or socket.gethostname()
        component = relations.get_component_id(check)
        is_separate = is_module or component in outages or component in late_outages
        return batches.setdefault(_BatchKey(host, component if is_separate else ""), AlertBatch(host))

    for alert in plan.to_send:
        get_batch(alert.check, is_module=alert.is_module_decision).alerts.append(alert)
    for alert, lead in plan.to_join:
        get_batch(lead.check).joins.append((alert, lead))
    return batches


def _select_batches_to_explain(batches: dict[_BatchKey, AlertBatch]) -> dict[_BatchKey, AlertBatch]:
    """Omit the batches that only join earlier incidents if there are many: each one delays all alerts."""
    with_alerts = {key: batch for key, batch in batches.items() if batch.alerts}
    return with_alerts if len(batches) - len(with_alerts) > MAX_SEPARATE_OUTAGES else batches


def _collect_batch_evidence(
    runtime: Runtime, batch: AlertBatch, context: TriageContext
) -> RankedEvidence | None:
    failures = [alert for alert in (*batch.alerts, *batch.joined_alerts) if alert.needs_evidence]
    if not failures:
        return None
    leads = [lead for _, lead in batch.joins]
    failed_at = min(_get_failure_time(alert, context) for alert in failures)
    failed_at = min(
        [failed_at, *(context.states[lead.check].since for lead in leads if context.is_failing(lead.check))]
    )
    failing_checks = list(dict.fromkeys(item.check for item in (*leads, *failures)))
    try:
        return collect_evidence(runtime, failing_checks, failed_at, context.now)
    except Exception as error:
        logger.exception("Collecting the evidence about %s failed", ", ".join(failing_checks))
        return RankedEvidence(failed_at=failed_at, errors=(format_exception(error),))


def _get_failure_time(alert: Alert, context: TriageContext) -> datetime:
    incident, state = context.get_incident(alert), context.states.get(alert.check)
    if incident and alert.transition is Transition.OPENED:
        return incident.opened_at
    return min(state.since, alert.raised_at) if incident and state else alert.raised_at

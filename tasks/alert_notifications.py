"""Queues the notifications, the post updates and the diagnosis request of one batch of triaged alerts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ..models.alert_batch import AlertBatch, Delivery, compute_group_key
from ..models.alert_formatting import (
    build_alert_message,
    build_history_section,
    build_update_message,
    format_heading,
)
from ..models.alerts.alert import Alert
from ..models.brain.diagnosis_requests import DIAGNOSIS_TIMEOUT, DiagnosisRequest
from ..models.checks.readings import get_worst_status
from ..models.evidence.candidates import RankedEvidence
from ..models.incidents.incident import Incident, Transition
from ..models.notifications.buttons import ButtonTarget
from ..models.notifications.notification import Message, Notification, Purpose
from ..models.triage import MAX_BATCH_DELAY, TriageContext
from ..models.web import get_check_path, get_incident_path
from ..store import Db, alerts, events, incidents
from ..store.brain import diagnosis_requests
from ..store.evidence import EVIDENCE
from ..store.notifications import button_targets, outbox
lazy from .actions.offers import attach_actions
lazy from .logs.burst_posts import find_burst_posts


class BatchNotifier:
    def __init__(self, db: Db, batch: AlertBatch, context: TriageContext) -> None:
        self._db, self._batch, self._context, self._config = db, batch, context, context.config
        self._leads = {lead.id: lead for _, lead in batch.joins}
        sent_ids = {alert.incident_id for alert in batch.alerts if alert.incident_id}
        member_ids = {alert.incident_id for alert in batch.joined_alerts if alert.incident_id}
        self._thread_roots = outbox.get_thread_roots(db, [*sent_ids, *member_ids, *self._leads])
        self._earlier_members = alerts.list_joined(db, [*sent_ids, *self._leads])
        self._escalating_ids = self._find_escalating_ids()
        self._burst_posts = self._find_burst_posts()
        self._thread_roots |= self._burst_posts

    def _find_escalating_ids(self) -> set[int]:
        """Return the ids of the joining alerts that need a notification rather than an edit of a post."""
        severities = {lead.id: lead.severity for lead in self._leads.values()}
        for alert in self._earlier_members:
            if alert.lead_id in severities:
                severities[alert.lead_id] = get_worst_status(severities[alert.lead_id], alert.severity)
        member_checks = {(alert.lead_id, alert.check) for alert in self._earlier_members}
        escalating_ids: set[int] = set()
        for alert, lead in self._batch.joins:
            is_new_member = alert.check != lead.check and (lead.id, alert.check) not in member_checks
            has_no_reminder = lead.acked_at or self._context.is_silenced(lead)
            if (
                alert.severity.rank > severities[lead.id].rank
                or (alert.transition is Transition.WORSENED and has_no_reminder)
                or (alert.is_log_error and lead.acked_at and is_new_member)
            ):
                escalating_ids.add(alert.id)
        return escalating_ids

    def _find_burst_posts(self) -> dict[tuple[int, str], int]:
        """Return the posts to update, by incident id and channel: those of an incident's first errors."""
        posts: dict[tuple[int, str], int] = {}
        context = self._context
        for alert in self._batch.alerts:
            if alert.incident_id and alert.transition is Transition.OPENED and context.is_log(alert.check):
                found = find_burst_posts(self._db, alert, context.states[alert.check].every, context.now)
                posts |= {(alert.incident_id, channel): post_id for channel, post_id in found.items()}
        return posts

    def enqueue_batch(self) -> None:
        to_diagnose, request_id = self._list_alerts_to_diagnose(), None
        if to_diagnose:
            request = DiagnosisRequest(created_at=self._context.now, alert_ids=tuple(to_diagnose))
            request_id = diagnosis_requests.add_request(self._db, request)
            if self._batch.evidence:
                EVIDENCE.put(self._db, str(request_id), self._batch.evidence)
        for (channel, thread), delivery in self._route_alerts().items():
            if thread and not (delivery.alerts or delivery.raises_severity):
                self._enqueue_update(channel, thread, delivery)
            else:
                is_diagnosed = any(alert.id in to_diagnose for alert in (*delivery.alerts, *delivery.members))
                self._enqueue_alert(channel, thread, delivery, request_id if is_diagnosed else None)
        self._record_batch()

    def enqueue_escalation(self, channel: str) -> None:
        """Send the batch, whose alerts were already triaged, to `channel` in a new thread."""
        self._enqueue_alert(channel, None, Delivery(self._batch.alerts), None)

    def forward_member_alerts(self) -> None:
        """Send a member's reminders and recovery to the peers that know the member but not its lead."""
        for alert in self._batch.alerts:
            incident = self._context.get_incident(alert)
            if not (incident and incident.lead_id):
                continue
            lead_roots = outbox.get_thread_roots(self._db, [incident.lead_id])
            for channel in self._config.routes:
                thread = self._thread_roots.get((incident.id, channel))
                is_silent = alert.transition is Transition.REMINDER and incident.acked_at
                if thread and (incident.lead_id, channel) not in lead_roots and not is_silent:
                    self._enqueue_alert(channel, thread, Delivery([alert]), None)

    def _list_alerts_to_diagnose(self) -> dict[int, Alert]:
        batch = self._batch
        recovered = {alert.incident_id for alert in batch.alerts if alert.transition is Transition.RECOVERED}
        skipped_ids = recovered | {incident_id for incident_id, _ in self._burst_posts}
        selected = [
            item for item in batch.alerts if item.needs_diagnosis and item.incident_id not in skipped_ids
        ]
        if selected or any(
            item.needs_diagnosis and item.id in self._escalating_ids for item in batch.joined_alerts
        ):
            selected += batch.joined_alerts
        return {alert.id: alert for alert in selected}

    def _route_alerts(self) -> dict[tuple[str, int | None], Delivery]:
        """Group the batch by channel and thread. A channel notified of an incident gets all its updates."""
        deliveries: dict[tuple[str, int | None], Delivery] = defaultdict(Delivery)
        keys: dict[tuple[int | None, str], tuple[str, int | None]] = {}
        for alert in self._batch.alerts:
            routed_channels = self._select_channels(alert)
            for channel in self._config.routes:
                thread = self._thread_roots.get((alert.incident_id or 0, channel))
                if thread or channel in routed_channels:
                    delivery = deliveries[channel, thread]
                    is_update = alert.starts_failure and (alert.incident_id, channel) in self._burst_posts
                    (delivery.members if is_update else delivery.alerts).append(alert)
                    keys[alert.incident_id, channel] = channel, thread
        for alert, lead in self._batch.joins:
            routed_channels = self._select_channels(alert)
            for channel in self._config.routes:
                thread = self._thread_roots.get((lead.id, channel))
                is_informed = thread or (lead.id, channel) in keys
                if channel in routed_channels or (is_informed and self._is_visible(channel, alert.check)):
                    thread = thread or self._find_member_thread(alert, lead, channel)
                    delivery = deliveries[keys.get((lead.id, channel), (channel, thread))]
                    delivery.members.append(alert)
                    delivery.raises_severity |= alert.id in self._escalating_ids
                    if self._is_visible(channel, lead.check):
                        delivery.lead_ids.add(lead.id)
        return deliveries

    def _find_member_thread(self, alert: Alert, lead: Incident, channel: str) -> int | None:
        """Return the thread of a peer that cannot see `lead`, if `alert` continues a known failure."""
        if alert.starts_failure or self._is_visible(channel, lead.check):
            return None
        return self._thread_roots.get((alert.incident_id or 0, channel))

    def _select_channels(self, alert: Alert) -> list[str]:
        if alert.channel in self._config.routes:
            return [alert.channel]
        return self._config.get_alert_channels(alert.check, alert.severity)

    def _is_visible(self, channel: str, check: str) -> bool:
        return self._config.is_visible_on_channel(channel, check)

    def _filter_evidence(self, channel: str) -> RankedEvidence | None:
        evidence = self._batch.evidence
        return evidence and evidence.filter_checks(partial(self._is_visible, channel))

    def _enqueue_alert(
        self, channel: str, thread: int | None, delivery: Delivery, request_id: int | None
    ) -> None:
        batch, now = self._batch, self._context.now
        primary, members = (delivery.alerts, delivery.members) if delivery.alerts else (delivery.members, [])
        group = [*primary, *members]
        evidence = self._filter_evidence(channel)
        other_checks = {alert.check for alert in batch.joined_alerts} - {alert.check for alert in group}
        if evidence != batch.evidence or not all(self._is_visible(channel, name) for name in other_checks):
            request_id = None  # the diagnosis may quote a check that this peer cannot see
        key = compute_group_key(group)
        # Acknowledging or snoozing a lead covers its members, so the buttons omit their incidents.
        target = ButtonTarget.from_alerts(
            [*primary, *(item for item in members if not item.incident_id)], key, now
        )
        button_targets.add_target(self._db, target)
        dependents = {
            alert.check
            for alert in members
            if alert.incident_id
            and any(item.check in self._context.relations.get_dependencies(alert.check) for item in primary)
        }
        message = build_alert_message(
            primary,
            members,
            batch.host,
            target,
            evidence=evidence if any(alert.needs_evidence for alert in group) else None,
            dependents=dependents,
        )
        if history := self._list_earlier_members(channel, delivery):
            failing_checks = set(filter(self._context.is_failing, (alert.check for alert in history)))
            message = message.with_section(build_history_section(history, failing_checks))
        if self._config.actions and not self._config.routes[channel].is_peer:
            message = attach_actions(self._db, self._config, message, group)
        if batch.diagnosis:
            message = message.with_section(batch.diagnosis)
        # The batching delay counts towards `DIAGNOSIS_TIMEOUT`.
        waiting_since = min(now, max(min(alert.raised_at for alert in group), now - MAX_BATCH_DELAY))
        notification = Notification(
            key=key,
            channel=channel,
            purpose=Purpose.ALERT,
            message=Message.model_validate(dict(message) | {"url": self._build_link(channel, primary)}),
            created_at=now,
            not_before=waiting_since + DIAGNOSIS_TIMEOUT if request_id else now,
            checks=tuple(dict.fromkeys(alert.check for alert in group)),
            incident_ids=delivery.incident_ids,
            wake_id=request_id,
            parent_id=thread,
        )
        outbox.enqueue_notification(self._db, notification)

    def _build_link(self, channel: str, group: Sequence[Alert]) -> str:
        """Return the URL of the page that covers all of `group`. Peers get none: they have no login."""
        public_url, checks = self._config.web.public_url, {alert.check for alert in group}
        if not public_url or self._config.routes[channel].is_peer:
            return ""
        path, incident_id = "/", group[0].incident_id
        if incident_id and all(alert.incident_id == incident_id for alert in group):
            path = get_incident_path(incident_id)
        elif len(checks) == 1 and group[0].check in self._context.relations:
            path = get_check_path(group[0].check)
        return public_url + path

    def _list_earlier_members(self, channel: str, delivery: Delivery) -> list[Alert]:
        """Return the alerts that joined before. A channel that cannot edit its posts has not shown them."""
        lead_ids = {alert.incident_id for alert in delivery.alerts if not alert.starts_failure}
        return [
            alert
            for alert in self._earlier_members
            if alert.lead_id in lead_ids | delivery.lead_ids and self._is_visible(channel, alert.check)
        ]

    def _enqueue_update(self, channel: str, thread: int, delivery: Delivery) -> None:
        evidence, now = self._filter_evidence(channel), self._context.now
        stored = (incidents.INCIDENT_EVIDENCE.get(self._db, str(lead_id)) for lead_id in delivery.lead_ids)
        has_new_cause = evidence and evidence.headline not in {
            "",
            *(item and item.headline for item in stored),
        }
        update = Notification(
            key=f"{compute_group_key(delivery.members)}/update/{thread}",
            channel=channel,
            purpose=Purpose.UPDATE,
            message=build_update_message(delivery.members, evidence if has_new_cause else None),
            created_at=now,
            not_before=now,
            checks=tuple(dict.fromkeys(alert.check for alert in delivery.members)),
            incident_ids=delivery.incident_ids,
            parent_id=thread,
        )
        outbox.enqueue_notification(self._db, update)

    def _record_batch(self) -> None:
        db, batch, now = self._db, self._batch, self._context.now
        alerts.mark_processed(db, [alert.id for alert in batch.alerts], now)
        for alert in batch.alerts:
            incident = self._context.get_incident(alert)
            if incident and incident.lead_id and alert.starts_failure:
                incidents.set_lead(db, incident.id, None)
        for alert, lead in batch.joins:
            alerts.set_lead(db, alert.id, lead.id)
            reason = f"it joined incident #{lead.id} of {lead.check}"
            if alert.incident_id:
                incidents.set_lead(db, alert.incident_id, lead.id)
            else:
                alerts.mark_processed(db, [alert.id], now, reason)
            text = f'"{format_heading(alert)}" is reported with another alert: {reason}.'
            events.add_event(
                db, "alert.joined", (alert.check, lead.check), text, now, alert=alert.id, lead=lead.id
            )
        if batch.evidence and batch.evidence.candidates:
            explained_ids = {alert.incident_id for alert in batch.alerts if alert.needs_evidence}
            for incident_id in filter(None, explained_ids | self._leads.keys()):
                incidents.INCIDENT_EVIDENCE.put(db, str(incident_id), batch.evidence)

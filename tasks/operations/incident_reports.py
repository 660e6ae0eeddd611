"""Past and open incidents, with their diagnoses, timelines and deliveries."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ...models.alerts.alert import Alert
from ...models.brain.calls import Spend
from ...models.brain.diagnosis_requests import DiagnosisRequest
from ...models.common.base import PulseError
from ...models.common.times import DAY, HOUR, MINUTE
from ...models.events import Event
from ...models.evidence.candidates import RankedEvidence
from ...models.incidents.incident import Incident, select_leads
from ...models.metrics.anomaly import ANOMALY_EVENT
from ...models.notifications.notification import Notification
from ...store import Db, alerts, events, incidents
from ...store.brain import calls, diagnosis_requests
from ...store.notifications import outbox
from ..runtime.context import Runtime

MAX_ID = 2**63 - 1
MAX_TIMELINE_EVENTS = 200
ANOMALY_LOOKBACK = 6 * HOUR
_MAX_DEFERRAL = DAY
"""Quiet hours can defer an incident's alerts until after it has closed."""


@dataclass(frozen=True)
class IncidentSummary:
    incident: Incident
    alerts: list[Alert]
    requests: list[DiagnosisRequest]
    """The diagnosis requests for its alerts, oldest first."""
    members: list[Incident]
    log_errors: list[Alert]
    """The log alerts that joined it."""
    evidence: RankedEvidence | None

    @property
    def member_checks(self) -> list[str]:
        names = dict.fromkeys(item.check for item in (*self.members, *self.log_errors))
        return [name for name in names if name != self.incident.check]

    @property
    def cause(self) -> str:
        """The most probable cause in one line, or "" if there is none."""
        return self.evidence.headline if self.evidence else ""

    @property
    def diagnosis(self) -> DiagnosisRequest | None:
        """The latest request with an answer, whether new or reused."""
        return next((request for request in reversed(self.requests) if request.answer), None)

    def get_duration(self, now: datetime) -> timedelta:
        return (self.incident.closed_at or now) - self.incident.opened_at


@dataclass(frozen=True)
class IncidentReport:
    summary: IncidentSummary
    timeline: list[Event]
    anomalies: list[Event]
    """Those of the check from `ANOMALY_LOOKBACK` before the incident until its end."""
    spend: Spend
    deliveries: list[Notification]


def list_incidents(
    runtime: Runtime,
    now: datetime,
    limit: int,
    *,
    check: str | None = None,
    before_id: int | None = None,
    since: datetime | None = None,
) -> list[IncidentSummary]:
    """Return the latest `limit` incidents, newest first. Without `check`, a group counts as its lead."""
    with runtime.store.read_transaction() as db:
        return _summarize_incidents(
            db,
            incidents.list_recent(
                db, limit, check=check, before_id=before_id, since=since, leads_only=check is None
            ),
            now,
        )


def list_open_and_recent(
    runtime: Runtime, now: datetime, limit: int, *, check: str | None = None
) -> list[IncidentSummary]:
    """Return the latest `limit` incidents and every older one that is still open, newest first."""
    with runtime.store.read_transaction() as db:
        selected = {item.id: item for item in incidents.list_open(db) if check in (None, item.check)}
        selected |= {
            item.id: item for item in incidents.list_recent(db, limit, check=check, leads_only=check is None)
        }
        leads = select_leads([selected[key] for key in sorted(selected, reverse=True)])
        return _summarize_incidents(db, leads, now)


def summarize_incidents(
    runtime: Runtime, selected: Sequence[Incident], now: datetime
) -> list[IncidentSummary]:
    with runtime.store.read_transaction() as db:
        return _summarize_incidents(db, selected, now)


def list_recent_alerts(runtime: Runtime, since: datetime, limit: int) -> list[Alert]:
    """Return the alerts that opened no incident, such as new log errors, newest first."""
    with runtime.store.read_transaction() as db:
        return alerts.list_without_incident(db, since, limit)


def get_incident_report(runtime: Runtime, incident_id: int, now: datetime) -> IncidentReport:
    with runtime.store.read_transaction() as db:
        if not (0 < incident_id <= MAX_ID and (incident := incidents.get_incident(db, incident_id))):
            raise PulseError(f"there is no incident #{incident_id}")
        [summary] = _summarize_incidents(db, [incident], now)
        check, start = incident.check, incident.opened_at
        deliveries = outbox.list_for_incident(db, incident_id, start, _get_last_alert_time(incident, now))
        end = max([incident.closed_at or now, *(item.sent_at or item.created_at for item in deliveries)])
        candidates = events.find_events(
            db, about=check, since=start, until=end + MINUTE, last=MAX_TIMELINE_EVENTS
        )
        return IncidentReport(
            summary,
            [event for event in candidates if event.data.get("incident_id", incident_id) == incident_id],
            events.find_events(
                db, about=check, types=[ANOMALY_EVENT], since=start - ANOMALY_LOOKBACK, until=end, last=20
            ),
            calls.sum_for_requests(db, [request.id for request in summary.requests], start),
            deliveries,
        )


def _summarize_incidents(db: Db, selected: Sequence[Incident], now: datetime) -> list[IncidentSummary]:
    if not selected:
        return []
    summaries = {
        incident.id: IncidentSummary(
            incident,
            [],
            [],
            [],
            [],
            incidents.INCIDENT_EVIDENCE.get(db, str(incident.lead_id or incident.id)),
        )
        for incident in selected
    }
    for member in incidents.list_members(db, summaries):
        summaries[member.lead_id or 0].members.append(member)
    for alert in alerts.list_joined(db, summaries):
        if not alert.incident_id:
            summaries[alert.lead_id or 0].log_errors.append(alert)
    by_alert_id: dict[int, IncidentSummary] = {}
    for alert in alerts.list_for_incidents(db, summaries):
        by_alert_id[alert.id] = summaries[alert.incident_id or 0]
        by_alert_id[alert.id].alerts.append(alert)
    periods = {(incident.opened_at, _get_last_alert_time(incident, now)) for incident in selected}
    for request in diagnosis_requests.list_for_alerts(db, by_alert_id.keys(), periods):
        for alert_id in by_alert_id.keys() & request.alert_ids:
            if request not in (requests := by_alert_id[alert_id].requests):
                requests.append(request)
    return list(summaries.values())


def _get_last_alert_time(incident: Incident, now: datetime) -> datetime:
    return (incident.closed_at or now) + _MAX_DEFERRAL

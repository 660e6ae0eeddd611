"""Finds the checks that raised the most alerts in the week."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from ...models.alerts.alert import Alert
from ...models.audit.report import AuditFinding, AuditTopic
from ...models.checks.readings import Status
from ...models.common.text import format_count
from ...models.incidents.incident import Transition
from ...store import Db, alerts, events, incidents, logs
from ..config.resolved_config import ResolvedConfig
from .recommendations import CheckHistory, build_recommendation

MAX_ALERTS, MAX_CHECKS = 20_000, 5
NOISY_FAILURE_COUNT, NOISY_ALERT_COUNT = 3, 6


def find_noisy_checks(db: Db, setup: ResolvedConfig, since: datetime) -> Iterator[AuditFinding]:
    histories = _load_histories(db, setup, since)
    noisy = sorted(filter(_is_noisy, histories.values()), key=lambda history: -len(history.alerts))
    for history in noisy[:MAX_CHECKS]:
        proposal, setting = build_recommendation(history, histories, setup)
        if setting.startswith("[checks.") and setup.config.checks is None:
            proposal += " List your other checks too, since listing any replaces the defaults."
        failures = f", for {format_count(len(history.failures), 'failure')}" if history.failures else ""
        text = f"It raised {format_count(len(history.alerts), 'alert')} this week{failures}."
        yield AuditFinding(
            topic=AuditTopic.NOISE, subject=history.name, text=text, proposal=proposal, setting=setting
        )


def _load_histories(db: Db, setup: ResolvedConfig, since: datetime) -> dict[str, CheckHistory]:
    """Omit alerts that were never sent, and those that the current settings would suppress."""
    alert_events = events.find_events(db, types=["alert"], since=since, last=MAX_ALERTS)
    muted = {(check, pattern.id) for check, pattern in logs.list_muted(db)}
    maintenance, zone = setup.config.maintenance.values(), setup.config.timezone
    sent_alerts: dict[str, list[Alert]] = defaultdict(list)
    for alert in alerts.get_alerts(db, [item.data["alert"] for item in alert_events]):
        check = setup.checks.get(alert.check)
        is_suppressed = (
            (alert.check, alert.part) in muted
            or bool(alert.incident_id and check and check.severity is Status.WARN)
            or any(window.is_active_for(alert.check, alert.raised_at, zone) for window in maintenance)
        )
        if (check or alert.check in setup.modules) and not alert.hold_reason and not is_suppressed:
            sent_alerts[alert.check].append(alert)
    return {
        name: CheckHistory(name, sent, incidents.get_latest(db, name)) for name, sent in sent_alerts.items()
    }


def _is_noisy(history: CheckHistory) -> bool:
    """Do not count one long outage as noise, unless it is unacknowledged and still sends reminders."""
    ignored = {Transition.RECOVERED}
    if not history.is_unacknowledged:
        ignored.add(Transition.REMINDER)
    alert_count = sum(alert.transition not in ignored for alert in history.alerts)
    return len(history.failures) >= NOISY_FAILURE_COUNT or alert_count >= NOISY_ALERT_COUNT

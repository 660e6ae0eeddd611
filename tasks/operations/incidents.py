"""Acknowledging and snoozing incidents."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from ...models.alert_formatting import format_heading
from ...models.alerts.alert import Alert
from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import mask_secrets
from ...models.common.text import truncate_text
from ...models.common.times import HOUR, format_timestamp, parse_duration
from ...models.incidents.incident import Incident, select_leads
from ...store import Db, events, incidents
from ...store.checks import states
from ...store.incidents import SNOOZED_UNTIL
from ..runtime.context import Runtime

MAX_NOTE_LENGTH = 2000
DEFAULT_SNOOZE = HOUR


class IncidentTarget(NamedTuple):
    check: str
    incident: Incident | None
    """The check's open incident, if any."""


def acknowledge_incident(
    runtime: Runtime, name: str | None, note: str = "", *, now: datetime, by: str = ""
) -> str:
    """Acknowledge by check name or incident id. `name` is optional if exactly one incident is open."""
    with runtime.store.write_transaction() as db:
        return acknowledge_target(db, resolve_target(db, runtime, name), note, now=now, by=by)


def acknowledge_target(db: Db, target: IncidentTarget, note: str, *, now: datetime, by: str) -> str:
    check, incident = target
    if not incident:
        raise PulseError(f"{check} has no open incident")
    note = truncate_text(mask_secrets(note), MAX_NOTE_LENGTH) or incident.note
    group = _list_open_group(db, incident)
    for member in group:
        changes = {"acked_at": now, "note": note if member.id == incident.id else member.note or note}
        incidents.save_incident(db, member.model_copy(update=changes))
    text = f"{check} is acknowledged{by and f' by {by}'}: no more reminders." + (note and f" Note: {note}")
    checks = [member.check for member in group]
    events.add_event(
        db, "incident.acknowledged", checks, text, now, incident_id=incident.id, note=note, by=by
    )
    return text


def _list_open_group(db: Db, incident: Incident) -> list[Incident]:
    """Return `incident` and the other open incidents of its group."""
    lead = incidents.get_incident(db, incident.lead_id) if incident.lead_id else None
    others = [*filter(None, [lead]), *incidents.list_members(db, [incident.lead_id or incident.id])]
    return [incident, *(other for other in others if other.is_open and other.id != incident.id)]


def acknowledge_alerts(db: Db, alerts: Iterable[Alert], note: str, *, now: datetime, by: str) -> list[str]:
    """Record the acknowledgement of those `alerts` that have no incident, such as log alerts."""
    alerts_by_text = {
        f'"{format_heading(alert)}" is acknowledged by {by}.' + (note and f" Note: {note}"): alert
        for alert in alerts
        if not alert.incident_id
    }
    for text, alert in alerts_by_text.items():
        events.add_event(db, "incident.acknowledged", alert.check, text, now, alert=alert.id, by=by)
    return list(alerts_by_text)


def snooze_incident(
    runtime: Runtime, name: str | None, duration: timedelta | None, *, now: datetime, by: str = ""
) -> str:
    """Silence the open incident or, if there is none, the check. A `duration` of None ends the snooze."""
    with runtime.store.write_transaction() as db:
        target = resolve_target(db, runtime, name)
        return snooze_target(db, target, duration, runtime.config.timezone, now=now, by=by)


def snooze_target(
    db: Db, target: IncidentTarget, duration: timedelta | None, zone: tzinfo, *, now: datetime, by: str
) -> str:
    check, incident = target
    until = now + duration if duration else None
    if incident:
        for member in _list_open_group(db, incident):
            incidents.save_incident(db, member.model_copy(update={"snoozed_until": until}))
    if not until:
        SNOOZED_UNTIL.delete(db, check)
        text = f"{check} is no longer snoozed{by and f' (ended by {by})'}."
    else:
        if not incident:
            SNOOZED_UNTIL.put(db, check, until)
        text = f"{check} is snoozed{by and f' by {by}'} until {format_timestamp(until, now, zone)}"
        text += ", unless it recovers or gets worse." if incident else "; alerts are deferred until then."
    events.add_event(db, "incident.snoozed", check, text, now, until=until, by=by)
    return text


def snooze_from_arguments(
    runtime: Runtime, name: str | None, duration: str | None, *, now: datetime, by: str = ""
) -> str:
    """Snooze with optional arguments: `2h` alone is a duration for the only open incident."""
    if name and duration is None and re.fullmatch(r"[\d.]+ ?[a-z].*|off", name, re.IGNORECASE):
        with runtime.store.read_transaction() as db:
            if name not in list_check_names(db, runtime):
                name, duration = None, name
    return snooze_incident(runtime, name, parse_snooze_duration(duration), now=now, by=by)


def parse_snooze_duration(duration: str | None) -> timedelta | None:
    """Return the duration, or None for `off`."""
    try:
        return None if (duration or "").lower() == "off" else parse_duration(duration or DEFAULT_SNOOZE)
    except ValueError as error:
        raise PulseError(str(error)) from None


def list_check_names(db: Db, runtime: Runtime) -> list[str]:
    """List the configured checks and those that have run, which includes default and Python checks."""
    return sorted({*(runtime.config.checks or ()), *states.list_names(db)})


def resolve_target(db: Db, runtime: Runtime, name: str | None) -> IncidentTarget:
    open_incidents = {incident.check: incident for incident in incidents.list_open(db)}
    if name is None:
        leads = {incident.check: incident for incident in select_leads(list(open_incidents.values()))}
        if len(leads) != 1:
            choices = ", ".join(leads)
            raise PulseError(f"specify one of: {choices}" if choices else "no incident is open")
        return IncidentTarget(*leads.popitem())
    check_names = list_check_names(db, runtime)
    if name in open_incidents or name in check_names:
        return IncidentTarget(name, open_incidents.get(name))
    for check, incident in open_incidents.items():
        if name.removeprefix("#") == str(incident.id):
            return IncidentTarget(check, incident)
    raise PulseError(f"there is no check or open incident {name!r}{format_suggestion(name, check_names)}")

"""Emits a Prefect event when an incident opens or resolves, also for changes during a Prefect outage."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from prefect.client.orchestration import SyncPrefectClient

from ...models.common.text import truncate_text
from ...models.deployment_names import INCIDENT_EVENT_PREFIX
from ...models.incidents.incident import Incident
from ...store import Db, Store, incidents
from ...store.prefect_state import INCIDENT_CURSOR, IncidentCursor

BATCH_SIZE = 100
MAX_MESSAGE_LENGTH = 1000


def emit_incident_events(
    client: SyncPrefectClient, store: Store, get_url: Callable[[int], str], now: datetime
) -> bool:
    """Emit the events of at most `BATCH_SIZE` changed incidents. Return whether more have changed."""
    with store.read_transaction() as db:
        stored_cursor = INCIDENT_CURSOR.get(db)
        # Without a cursor, only the open incidents are emitted, not the history.
        cursor = stored_cursor or IncidentCursor(last_id=incidents.get_last_id(db))
        changed = _list_changed_incidents(db, cursor)
    if stored_cursor and not changed:
        return False
    batch, open_ids, payloads = changed[:BATCH_SIZE], set(cursor.open_ids), list[dict[str, Any]]()
    for incident in batch:
        transitions = [] if incident.id in open_ids else ["opened"]
        transitions += [] if incident.is_open else ["resolved"]
        for transition in transitions:
            occurred = now + timedelta(microseconds=len(payloads))  # Prefect orders events by this time
            payloads.append(_build_event(incident, transition, get_url(incident.id), occurred, cursor))
        (open_ids.add if incident.is_open else open_ids.discard)(incident.id)
    if payloads:
        # `emit_event` only queues an event in memory, and does not report a failed delivery.
        client.request("POST", "/events", json=payloads)
    last_id = max([cursor.last_id, *(incident.id for incident in batch)])
    with store.write_transaction() as db:
        INCIDENT_CURSOR.put(
            db, IncidentCursor(last_id=last_id, open_ids=sorted(open_ids), batch_count=cursor.batch_count + 1)
        )
    return len(changed) > BATCH_SIZE


def _list_changed_incidents(db: Db, cursor: IncidentCursor) -> list[Incident]:
    """Return the incidents that were created, reopened or closed since `cursor`, in order of ID."""
    previous_ids = set(cursor.open_ids)
    return [
        incident
        for incident in incidents.list_open_or_selected(db, previous_ids, after_id=cursor.last_id)
        if not (incident.is_open and incident.id in previous_ids)
    ]


def _build_event(
    incident: Incident, transition: str, url: str, occurred: datetime, cursor: IncidentCursor
) -> dict[str, Any]:
    # A repeated batch has the same IDs, by which Prefect detects duplicates.
    identity = f"{incident.id}/{incident.opened_at.isoformat()}/{transition}/{cursor.batch_count}"
    return {
        "id": str(uuid5(NAMESPACE_URL, identity)),
        "event": f"{INCIDENT_EVENT_PREFIX}{transition}",
        "occurred": occurred.isoformat(),
        "resource": {
            "prefect.resource.id": f"{INCIDENT_EVENT_PREFIX}{incident.id}",
            "prefect.resource.name": incident.check,
            "pulse.check": incident.check,
            "pulse.severity": incident.severity,
        },
        "payload": {
            "incident_id": incident.id,
            "check": incident.check,
            "severity": incident.severity,
            "message": truncate_text(incident.message, MAX_MESSAGE_LENGTH),
            "opened_at": incident.opened_at.isoformat(),
            "closed_at": incident.closed_at.isoformat() if incident.closed_at else None,
            "url": url,
        },
    }

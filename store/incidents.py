"""The incidents table."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from ..models.evidence.candidates import RankedEvidence
from ..models.incidents.incident import Incident
from .database.connection import Db, publish_on_commit
from .database.key_value import StateMap
from .database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata, to_row

TOPIC = "incidents"

incidents = sa.Table(
    "incidents",
    metadata,
    build_id_column(),
    sa.Column("check", sa.String, nullable=False),
    sa.Column("severity", sa.String, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("opened_at", UtcDateTime, nullable=False),
    sa.Column("notified_at", UtcDateTime, nullable=False),
    sa.Column("notified_conditions", sa.JSON, nullable=False),
    sa.Column("closed_at", UtcDateTime, index=True),
    sa.Column("transitions", sa.Integer, nullable=False),
    sa.Column("reminders", sa.Integer, nullable=False),
    sa.Column("flapping", sa.Boolean, nullable=False),
    sa.Column("recovery_delay_s", sa.Float, nullable=False),
    sa.Column("acked_at", UtcDateTime),
    sa.Column("note", sa.Text, nullable=False),
    sa.Column("snoozed_until", UtcDateTime),
    sa.Column("lead_id", sa.BigInteger, index=True),
    sa.Index("ix_incidents_check_id", "check", "id"),
    sqlite_autoincrement=True,
)


def save_incident(db: Db, incident: Incident) -> Incident:
    """Insert or update `incident`, and return it with its id."""
    publish_on_commit(db, TOPIC)
    if incident.id:
        db.execute(incidents.update().where(incidents.c.id == incident.id), to_row(incident))
        return incident
    new_id = db.execute(incidents.insert().returning(incidents.c.id), to_row(incident)).scalar_one()
    return incident.model_copy(update={"id": new_id})


def set_lead(db: Db, incident_id: int, lead_id: int | None) -> None:
    db.execute(incidents.update().where(incidents.c.id == incident_id).values(lead_id=lead_id))


def list_members(db: Db, lead_ids: Collection[int]) -> list[Incident]:
    query = incidents.select().where(incidents.c.lead_id.in_(lead_ids)).order_by(incidents.c.id)
    return load_all(db, Incident, query)


def get_incident(db: Db, incident_id: int) -> Incident | None:
    return load_one(db, Incident, incidents.select().where(incidents.c.id == incident_id))


def list_recent(
    db: Db,
    limit: int,
    *,
    check: str | None = None,
    before_id: int | None = None,
    since: datetime | None = None,
    leads_only: bool = False,
) -> list[Incident]:
    """Return incidents, newest first. With `since`, only those that were open at or after that time."""
    query = incidents.select().order_by(incidents.c.id.desc()).limit(limit)
    if check is not None:
        query = query.where(incidents.c.check == check)
    if leads_only:
        query = query.where(incidents.c.lead_id.is_(None))
    if before_id is not None:
        query = query.where(incidents.c.id < before_id)
    if since:
        query = query.where(incidents.c.closed_at.is_(None) | (incidents.c.closed_at >= since))
    return load_all(db, Incident, query)


def get_latest(db: Db, check: str) -> Incident | None:
    return next(iter(list_recent(db, 1, check=check)), None)


def get_latest_by_check(db: Db, checks: Collection[str]) -> dict[str, Incident]:
    newest = sa.select(sa.func.max(incidents.c.id)).where(incidents.c.check.in_(checks))
    query = incidents.select().where(incidents.c.id.in_(newest.group_by(incidents.c.check)))
    return {incident.check: incident for incident in load_all(db, Incident, query)}


def get_last_id(db: Db) -> int:
    return db.scalar(sa.select(sa.func.max(incidents.c.id))) or 0


def list_open(db: Db, since: datetime | None = None) -> list[Incident]:
    """Return the incidents that are open, or were closed at or after `since`, oldest first."""
    closed_at = incidents.c.closed_at
    condition = sa.or_(closed_at.is_(None), closed_at >= since if since else sa.false())
    return load_all(db, Incident, incidents.select().where(condition).order_by(incidents.c.id))


def list_open_checks(db: Db) -> list[str]:
    return list(db.scalars(sa.select(incidents.c.check).where(incidents.c.closed_at.is_(None))))


def list_open_or_notified(db: Db, since: datetime) -> list[Incident]:
    """Return the incidents that are open, or were notified at or after `since`, oldest first."""
    condition = sa.or_(incidents.c.closed_at.is_(None), incidents.c.notified_at >= since)
    return load_all(db, Incident, incidents.select().where(condition).order_by(incidents.c.id))


def list_open_or_selected(db: Db, ids: Collection[int], after_id: int) -> list[Incident]:
    """Return the incidents that are open, are in `ids` or are newer than `after_id`, oldest first."""
    condition = sa.or_(incidents.c.closed_at.is_(None), incidents.c.id.in_(ids), incidents.c.id > after_id)
    # Sorted here: with ORDER BY, SQLite would scan the table instead of using the indexes.
    return sorted(load_all(db, Incident, incidents.select().where(condition)), key=lambda item: item.id)


def purge_incidents(db: Db, before: datetime) -> int:
    statement = incidents.delete().where(incidents.c.closed_at < before).returning(incidents.c.id)
    deleted_ids = list(db.scalars(statement))
    for incident_id in deleted_ids:
        INCIDENT_EVIDENCE.delete(db, str(incident_id))
    return len(deleted_ids)


SNOOZED_UNTIL = StateMap("snooze/", datetime)
"""The snoozes of checks that have no open incident, by check name."""
ESCALATION_TIMERS = StateMap("escalation/", datetime)
"""When each incident that awaits escalation was notified, by `INCIDENT_ID/CHANNEL`."""
INCIDENT_EVIDENCE = StateMap("incident-evidence/", RankedEvidence)
"""The latest ranked evidence, by the id of the lead incident."""

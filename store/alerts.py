"""The alerts table. An alert is pending until triage has sent or dropped it."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

import sqlalchemy as sa

from ..models.alerts.alert import LOG_PATTERN_TRANSITIONS, SELF_CHECK_NAME, Alert
from ..models.checks.readings import Status
from ..models.common.masking import mask_secrets
from ..models.incidents.incident import Transition
from . import events
from .database.connection import Db, publish_on_commit
from .database.schema import UtcDateTime, build_id_column, build_insert, load_all, metadata, to_row

TOPIC = "alerts"

alerts = sa.Table(
    "alerts",
    metadata,
    build_id_column(),
    sa.Column("key", sa.String, nullable=False, unique=True),
    sa.Column("check", sa.String, nullable=False),
    sa.Column("transition", sa.String, nullable=False),
    sa.Column("severity", sa.String, nullable=False),
    sa.Column("summary", sa.Text, nullable=False),
    sa.Column("quote", sa.Text, nullable=False),
    sa.Column("raised_at", UtcDateTime, nullable=False),
    sa.Column("incident_id", sa.BigInteger, index=True),
    sa.Column("part", sa.String, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("needs_diagnosis", sa.Boolean, nullable=False),
    sa.Column("prompt", sa.Text, nullable=False),
    sa.Column("channel", sa.String),
    sa.Column("hold_reason", sa.String, nullable=False),
    sa.Column("processed_at", UtcDateTime, index=True),
    sa.Column("lead_id", sa.BigInteger, index=True),
    sa.Column("headline", sa.Text, nullable=False, server_default=""),
    sa.Column("record_count", sa.Integer, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)


def add_alert(db: Db, alert: Alert) -> bool:
    """Store `alert` and its event. Return False if an alert with the same key exists."""
    statement = build_insert(db, alerts).on_conflict_do_nothing(index_elements=["key"]).returning(alerts.c.id)
    alert_id = db.scalar(statement, to_row(alert))
    if alert_id is None:
        return False
    fields = {"check", "severity", "incident_id", "part", "quote"}
    data = alert.model_dump(include=fields, exclude_defaults=True) | {"alert": alert_id}
    events.add_event(db, f"alert.{alert.transition}", alert.check, alert.summary, alert.raised_at, **data)
    publish_on_commit(db, TOPIC)
    return True


def add_internal_alert(
    db: Db, key: str, summary: str, now: datetime, severity: Status = Status.ERROR
) -> bool:
    """Store an alert about Pulse itself, once per `key`."""
    alert = Alert(
        key=f"{SELF_CHECK_NAME}/{key}",
        check=SELF_CHECK_NAME,
        transition=Transition.INTERNAL,
        severity=severity,
        summary=summary,
        raised_at=now,
    )
    return add_alert(db, alert)


def get_alerts(db: Db, ids: Sequence[int]) -> list[Alert]:
    """Return the alerts in the order of `ids`."""
    by_id = {alert.id: alert for alert in load_all(db, Alert, alerts.select().where(alerts.c.id.in_(ids)))}
    return [by_id[alert_id] for alert_id in ids if alert_id in by_id]


def list_for_incidents(db: Db, incident_ids: Collection[int]) -> list[Alert]:
    return load_all(
        db, Alert, alerts.select().where(alerts.c.incident_id.in_(incident_ids)).order_by(alerts.c.id)
    )


def list_joined(db: Db, lead_ids: Collection[int]) -> list[Alert]:
    """Return the alerts that joined the incidents `lead_ids`, oldest first."""
    return load_all(db, Alert, alerts.select().where(alerts.c.lead_id.in_(lead_ids)).order_by(alerts.c.id))


def list_untriaged_checks(db: Db, since: datetime) -> list[str]:
    """Return the checks with a pending problem alert that was raised after `since` and has joined nothing."""
    is_problem = alerts.c.transition.in_([Transition.OPENED, Transition.REOPENED, *LOG_PATTERN_TRANSITIONS])
    is_new = sa.and_(alerts.c.processed_at.is_(None), alerts.c.lead_id.is_(None), alerts.c.raised_at > since)
    return list(db.scalars(sa.select(alerts.c.check).where(is_problem, is_new).distinct()))


def list_without_incident(db: Db, since: datetime, limit: int) -> list[Alert]:
    """Return the latest alerts that belong to no incident, such as log errors, newest first."""
    is_recent = (alerts.c.processed_at >= since) | alerts.c.processed_at.is_(None)
    query = alerts.select().where(is_recent, alerts.c.incident_id.is_(None), alerts.c.lead_id.is_(None))
    return load_all(
        db, Alert, query.order_by((alerts.c.id + 0).desc()).limit(limit)
    )  # `+ 0` avoids a scan by id


def list_pending(db: Db) -> list[Alert]:
    return load_all(db, Alert, alerts.select().where(alerts.c.processed_at.is_(None)).order_by(alerts.c.id))


def append_prompt(db: Db, check: str, question: str) -> bool:
    """Append `question` to the latest alert of `check` that awaits a diagnosis. Return whether one exists."""
    for alert in reversed(list_pending(db)):
        if alert.check == check and alert.needs_diagnosis and not alert.hold_reason:
            prompt = mask_secrets(f"{alert.prompt}\n\n{question}".strip())
            db.execute(alerts.update().where(alerts.c.id == alert.id).values(prompt=prompt))
            return True
    return False


def set_hold_reason(db: Db, ids: Iterable[int], reason: str) -> None:
    db.execute(alerts.update().where(alerts.c.id.in_(list(ids))).values(hold_reason=reason))


def set_lead(db: Db, alert_id: int, lead_id: int) -> None:
    db.execute(alerts.update().where(alerts.c.id == alert_id).values(lead_id=lead_id))


def mark_processed(db: Db, ids: Iterable[int], now: datetime, drop_reason: str = "") -> None:
    statement = alerts.update().where(alerts.c.id.in_(list(ids)))
    db.execute(statement.values(processed_at=now, hold_reason=drop_reason))


def purge_processed(db: Db, before: datetime) -> int:
    return db.execute(alerts.delete().where(alerts.c.processed_at < before)).rowcount

"""The queue of diagnosis requests."""

from collections.abc import Collection, Set
from datetime import datetime, timedelta

import sqlalchemy as sa

from ...models.brain.diagnosis_requests import DiagnosisRequest
from ...models.common.masking import mask_secrets
from ..database import row_leases
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata, to_row

TOPIC = "wakes"
LEASE_DURATION = timedelta(minutes=10)

requests = sa.Table(
    "diagnosis_requests",
    metadata,
    build_id_column(),
    sa.Column("created_at", UtcDateTime, nullable=False, index=True),
    sa.Column("alert_ids", sa.JSON, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("finished_at", UtcDateTime, index=True),
    sa.Column("outcome", sa.String, nullable=False),
    sa.Column("answer", sa.Text, nullable=False),
    *row_leases.build_lease_columns(),
    sqlite_autoincrement=True,
)


def add_request(db: Db, request: DiagnosisRequest) -> int:
    publish_on_commit(db, TOPIC)
    return db.execute(requests.insert().returning(requests.c.id), to_row(request)).scalar_one()


def get_request(db: Db, wake_id: int) -> DiagnosisRequest | None:
    return load_one(db, DiagnosisRequest, requests.select().where(requests.c.id == wake_id))


def list_for_alerts(
    db: Db, alert_ids: Set[int], periods: Collection[tuple[datetime, datetime]]
) -> list[DiagnosisRequest]:
    """Return the requests for any of `alert_ids` that were created in one of `periods`, oldest first."""
    created_at = requests.c.created_at
    candidates = sa.select(requests.c.id, requests.c.alert_ids).where(
        sa.or_(*(created_at.between(start, end) for start, end in periods))
    )
    rows = db.execute(candidates).all()
    ids = [request_id for request_id, alerts in rows if not alert_ids.isdisjoint(alerts)]
    return load_all(db, DiagnosisRequest, requests.select().where(requests.c.id.in_(ids)).order_by("id"))


def get_unclaimed(db: Db, wake_id: int, now: datetime) -> DiagnosisRequest | None:
    """Return the request, or None if it is finished or claimed."""
    query = requests.select().where(requests.c.id == wake_id, _is_claimable(now))
    return load_one(db, DiagnosisRequest, query)


def list_unclaimed_ids(db: Db, now: datetime) -> list[int]:
    """Return the IDs of the unfinished, unclaimed requests, oldest first."""
    return list(db.scalars(sa.select(requests.c.id).where(_is_claimable(now)).order_by(requests.c.id)))


def claim_request(
    db: Db, wake_id: int, now: datetime, duration: timedelta = LEASE_DURATION
) -> DiagnosisRequest | None:
    """Lease the request for `duration` and return it. Return None if it is finished or already claimed."""
    update = requests.update().where(requests.c.id == wake_id, _is_claimable(now))
    update = update.values(attempts=requests.c.attempts + 1, **row_leases.build_lease(now, duration))
    return load_one(db, DiagnosisRequest, update.returning(requests))


def finish_request(db: Db, wake_id: int, now: datetime, outcome: str, answer: str = "") -> bool:
    """Store the request's outcome. Return False if it was already finished."""
    update = requests.update().where(requests.c.id == wake_id, requests.c.finished_at.is_(None))
    update = update.values(finished_at=now, outcome=outcome, answer=mask_secrets(answer))
    return bool(db.execute(update.values(**row_leases.UNCLAIMED)).rowcount)


def release_dead_leases(db: Db) -> None:
    row_leases.release_dead_leases(db, requests)


def purge_requests(db: Db, before: datetime) -> int:
    return db.execute(requests.delete().where(requests.c.finished_at < before)).rowcount


def _is_claimable(now: datetime) -> sa.ColumnElement[bool]:
    return sa.and_(requests.c.finished_at.is_(None), row_leases.is_unclaimed(requests, now))

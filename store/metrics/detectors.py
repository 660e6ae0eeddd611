"""The learned state of the anomaly detectors, as compressed JSON."""

from collections.abc import Collection, Mapping
from compression import zlib
from contextlib import suppress
from functools import cache

import sqlalchemy as sa
from pydantic import TypeAdapter, ValidationError

from ...models.metrics.tracker import CheckTracker
from ..database.connection import Db
from ..database.schema import metadata, upsert_rows

anomaly_detectors = sa.Table(
    "anomaly_detectors",
    metadata,
    sa.Column("check", sa.String, primary_key=True),
    sa.Column("state", sa.LargeBinary, nullable=False),
)


def serialize_tracker(tracker: CheckTracker) -> bytes:
    return zlib.compress(_get_adapter().dump_json(tracker), 1)


def save_trackers(db: Db, states: Mapping[str, bytes]) -> None:
    """Store the results of `serialize_tracker`, by check name."""
    upsert_rows(db, anomaly_detectors, [{"check": name, "state": state} for name, state in states.items()])


def load_trackers(db: Db, checks: Collection[str]) -> dict[str, CheckTracker]:
    """Return the stored trackers of `checks`. A corrupt one is omitted, so that its check learns again."""
    trackers: dict[str, CheckTracker] = {}
    for name, state in db.execute(anomaly_detectors.select().where(anomaly_detectors.c.check.in_(checks))):
        with suppress(zlib.error, ValidationError, TypeError):
            trackers[name] = _get_adapter().validate_json(zlib.decompress(state))
    return trackers


def delete_trackers(db: Db, checks: Collection[str]) -> None:
    db.execute(anomaly_detectors.delete().where(anomaly_detectors.c.check.in_(checks)))


@cache
def _get_adapter() -> TypeAdapter[CheckTracker]:
    return TypeAdapter(CheckTracker)

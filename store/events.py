"""The event log."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from ..models.common.masking import mask_data, mask_secrets
from ..models.events import Event
from .database.connection import Db, publish_on_commit
from .database.schema import UtcDateTime, build_id_column, metadata, select_distinct_values

TOPIC = "events"

events = sa.Table(
    "events",
    metadata,
    build_id_column(),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("time", UtcDateTime, nullable=False, index=True),
    sa.Column("subjects", sa.JSON, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("data", sa.JSON, nullable=False),
    sa.Index("ix_events_type_id", "type", "id"),
    sqlite_autoincrement=True,  # ids are not reused after a purge, so a follower's cursor stays valid
)
event_subjects = sa.Table(
    "event_subjects",
    metadata,
    sa.Column("subject", sa.String, primary_key=True),
    sa.Column("event_id", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

_TYPES = select_distinct_values(events.c.type)
# MIN(id) would scan the table from its start. MIN(id + 0) makes the planner use the index on `time`.
_ID_BY_TIME = events.c.id + 0
_MAX_SCANNED_PERIOD = timedelta(days=2)
_MAX_REORDERED_EVENTS = 1000
"""How far the order of ids is assumed to differ from the order of times."""


def add_event(
    db: Db, type: str, subject: str | Iterable[str], text: str, now: datetime, /, **data: object
) -> None:
    """Append an event about `subject`. `text` is the line that `pulse why` shows."""
    subjects = list(dict.fromkeys(map(mask_secrets, [subject] if isinstance(subject, str) else subject)))
    text = mask_secrets(text)
    row = {"type": type, "time": now, "subjects": subjects, "text": text, "data": mask_data(data)}
    event_id = db.execute(events.insert().returning(events.c.id), row).scalar_one()
    if subjects:
        db.execute(event_subjects.insert(), [{"subject": name, "event_id": event_id} for name in subjects])
    publish_on_commit(db, TOPIC)


def list_types(db: Db) -> list[str]:
    return list(db.scalars(_TYPES))


def find_events(
    db: Db,
    *,
    types: Sequence[str] = (),
    about: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    after_id: int = 0,
    before_id: int | None = None,
    first: int | None = None,
    last: int | None = None,
) -> list[Event]:
    """Return matching events, oldest first. A type is a prefix: `alert` matches `alert.opened`."""
    query, order = events.select(), events.c.id
    if about is not None:
        order = event_subjects.c.event_id
        query = query.join(event_subjects, order == events.c.id)
        query = query.where(event_subjects.c.subject == mask_secrets(about))
    if types:
        # For exact types the index returns events in order. A range condition would need a sort.
        prefixes = tuple(f"{name}." for name in types)
        matching_types = [name for name in db.scalars(_TYPES) if f"{name}.".startswith(prefixes)]
        query = query.where(events.c.type.in_(matching_types))
    if since:
        query = query.where(events.c.time >= since)
        # The id range is found by scanning the period's events. In a long period, those of a type are fewer.
        if not after_id and not (types and until and until - since > _MAX_SCANNED_PERIOD):
            is_in_period = events.c.time.between(since, until) if until else events.c.time >= since
            id_range = sa.select(sa.func.min(_ID_BY_TIME), sa.func.max(_ID_BY_TIME) if until else sa.null())
            first_id, last_id = db.execute(id_range.where(is_in_period)).one()
            if first_id is None:
                return []
            after_id = first_id - 1
            if last_id is not None:
                query = query.where(order <= last_id)
    if until:
        query = query.where(events.c.time <= until)
    if after_id:
        query = query.where(order > after_id)
    if before_id is not None:
        query = query.where(order < before_id)
    if last is not None:
        return _load_events(db, query.order_by(order.desc()).limit(last))[::-1]
    return _load_events(db, query.order_by(order).limit(first))


def get_last_id(db: Db) -> int:
    return db.scalar(sa.select(sa.func.max(events.c.id))) or 0


def get_last_id_until(db: Db, until: datetime) -> int:
    """Return the highest id among the events shortly before `until`, without scanning the later ones."""
    query = sa.select(events.c.id).where(events.c.time <= until).order_by(events.c.time.desc())
    return max(db.scalars(query.limit(_MAX_REORDERED_EVENTS)), default=0)


def purge_events(db: Db, before: datetime, max_count: int) -> int:
    """Delete events older than `before` or beyond the newest `max_count`. Return the row count."""
    # Filter by time, not by id: an event written under a wrong clock must not expire its predecessors.
    expired = sa.or_(events.c.time < before, events.c.id <= get_last_id(db) - max_count)
    ids = sa.select(events.c.id).where(expired)
    db.execute(event_subjects.delete().where(event_subjects.c.event_id.in_(ids)))
    return db.execute(events.delete().where(expired)).rowcount


def _load_events(db: Db, query: sa.Executable) -> list[Event]:
    """Load events without validation, which would mask them again and double the time of a long listing."""
    return [
        Event.model_construct(id=id, type=type, time=time, subjects=tuple(subjects), text=text, data=data)
        for id, type, time, subjects, text, data in db.execute(query).all()
    ]

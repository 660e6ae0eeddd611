"""Each check's latest reading, and the state of its conditional tasks."""

from collections.abc import Collection, Iterable
from datetime import datetime

import sqlalchemy as sa

from ...models.checks.readings import Reading, Status
from ...models.incidents.incident import CheckState
from ..database.connection import Db
from ..database.key_value import StateKey, StateMap
from ..database.schema import UtcDateTime, load_all, metadata, to_row, upsert_rows

FIRED_TASKS = StateMap("fired/", dict[str, datetime | None])
"""By check: the conditional tasks that fired, each with the time its condition cleared, or None."""
LAST_TEST_WRITE = StateKey("probe/test-write", datetime)

check_states = sa.Table(
    "check_states",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("every", sa.Interval, nullable=False),
    sa.Column("reading", sa.JSON, nullable=False),
    sa.Column("checked_at", UtcDateTime, nullable=False),
    sa.Column("since", UtcDateTime, nullable=False),
    sa.Column("confirmation", sa.JSON, nullable=False),
)


def save_states(db: Db, states: Iterable[CheckState]) -> None:
    upsert_rows(db, check_states, [to_row(state) for state in states])


def get_states(db: Db, names: Collection[str] | None = None) -> dict[str, CheckState]:
    """Return the state of every check, or of those in `names`, sorted by name."""
    query = check_states.select().order_by(check_states.c.name)
    if names is not None:
        query = query.where(check_states.c.name.in_(names))
    return {state.name: state for state in load_all(db, CheckState, query)}


def get_brief_states(db: Db) -> dict[str, CheckState]:
    """Like `get_states`, but a reading has only its status and message. Masking its data is slow."""
    columns = check_states.c
    query = sa.select(
        *columns["name", "type", "every", "checked_at", "since"],
        *(columns.reading[key].as_string().label(key) for key in ("status", "message")),
    )
    return {
        row.name: CheckState(
            name=row.name,
            type=row.type,
            every=row.every,
            reading=Reading(status=row.status, message=row.message),
            checked_at=row.checked_at,
            since=row.since,
        )
        for row in db.execute(query.order_by(columns.name))
    }


def get_failing_or_pending(db: Db) -> dict[str, CheckState]:
    """Return the state of each check that is failing or has a pending transition."""
    failing_statuses = [status for status in Status if status.is_failing]
    is_failing = check_states.c.reading["status"].as_string().in_(failing_statuses)
    is_pending = check_states.c.confirmation["pending_transition"].as_string() != ""
    query = check_states.select().where(is_failing | is_pending)
    return {state.name: state for state in load_all(db, CheckState, query)}


def list_names(db: Db, check_type: str | None = None) -> list[str]:
    condition = check_states.c.type == check_type if check_type else sa.true()
    return list(db.scalars(sa.select(check_states.c.name).where(condition)))


def list_checked_since(db: Db, since: datetime) -> list[str]:
    return list(db.scalars(sa.select(check_states.c.name).where(check_states.c.checked_at >= since)))


def delete_states(db: Db, names: Collection[str]) -> None:
    db.execute(check_states.delete().where(check_states.c.name.in_(names)))

"""Corrects stored times after the wall clock was set back.

One rule applies to every time that is later than the corrected clock. A timestamp becomes the current time,
and a deadline moves back by the step, so that its remaining duration is unchanged.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple, cast

import sqlalchemy as sa
from pydantic import BaseModel

from ..models.common.clock import CLOCK_TOLERANCE, ClockSample
from . import actions, alerts, curate, inbox, incidents, logs, nag, pause_state, scheduled_runs, schedules
from .audit import AUDIT_STATE
from .brain import calls, diagnoses, diagnosis_requests
from .brain.state import OUTAGE
from .briefing import circuit_breakers, windows
from .checks import pings, states
from .database.connection import Db
from .database.key_value import StateKey, StateMap
from .database.schema import UtcDateTime
from .heartbeat import LAST_RESPONSE_TIME
from .hub import inbound_messages
from .notifications import outbox
from .signals.state import LAST_TICK

CLOCK_SAMPLES = StateMap("clock/sample/", ClockSample)
"""The latest sample of each host's clocks. It lets one process, and only one, correct each step."""
SCHEDULES_OUTDATED = StateKey("clock/schedules-outdated", bool)
"""Set while Prefect's upcoming runs are those that it scheduled before the clock was set back."""


class _TimedTable(NamedTuple):
    table: sa.Table
    active: sa.ColumnElement[bool] = sa.true()
    """Selects the rows whose times still affect a decision."""


# History, such as events, is not listed: it keeps the times that the clock showed.
_TABLES = (
    _TimedTable(alerts.alerts, alerts.alerts.c.processed_at.is_(None)),
    _TimedTable(calls.calls),
    _TimedTable(circuit_breakers.breakers),
    _TimedTable(curate.transcripts),
    _TimedTable(diagnoses.diagnoses),
    _TimedTable(diagnosis_requests.requests, diagnosis_requests.requests.c.finished_at.is_(None)),
    _TimedTable(inbox.inbox, inbox.inbox.c.done_at.is_(None)),
    _TimedTable(incidents.incidents),
    _TimedTable(logs.log_patterns),
    _TimedTable(nag.commitments),
    _TimedTable(outbox.notifications, outbox.IS_PENDING),
    _TimedTable(outbox.queue_states),
    _TimedTable(states.check_states),
    _TimedTable(windows.windows),
)
_DEADLINE_COLUMNS = {
    "claimed_until",
    "not_before",
    "replies_throttled_until",
    "retry_at",
    "snoozed_until",
    "throttled_until",
}
_CALENDAR_COLUMNS = {"due_at"}
"""Dates that a person chose, which are correct whatever the clock showed."""

_STATE_MAPS: Mapping[StateMap[Any], str | None] = {
    actions.ACTIVE_RUNS: None,
    AUDIT_STATE.entries: None,
    curate.FIRST_RUN.entries: None,
    inbound_messages.PEER_USAGE: None,
    incidents.ESCALATION_TIMERS: None,
    incidents.SNOOZED_UNTIL: "",
    LAST_RESPONSE_TIME.entries: None,
    LAST_TICK.entries: None,
    logs.RATE_LIMITS: None,
    OUTAGE.entries: "until",
    pause_state.TIMED_PAUSES.entries: "until",
    pings.JOB_STATES: None,
    pings.LATEST_RUNS: None,
    pings.WAIT_STARTS: None,
    scheduled_runs.FALLBACK_RUNS: None,
    scheduled_runs.PREFECT_RUNS: None,
    schedules.DIGEST_STATE.entries: None,
    schedules.TASK_STATES: None,
    states.FIRED_TASKS: None,
}
"""The name of each value's deadline field: "" if the value is itself a deadline, None if it has none."""


def correct_times(db: Db, now: datetime, rollback: timedelta) -> None:
    """Correct the stored times after the clock was set back by `rollback`, which is zero if unknown.

    A record with a timestamp in the future was written by a clock that was at least that far ahead, so its
    deadlines are corrected even if `rollback` is zero.
    """
    for table, active in _TABLES:
        _correct_table(db, table, active, now, rollback)
    for state_map, deadline_field in _STATE_MAPS.items():
        for name, value in state_map.get_all(db).items():
            timestamps = [time for field, time in _iter_times(value) if field != deadline_field]
            if shift := _compute_shift(timestamps, now, rollback):
                state_map.put(db, name, _shift_value(value, now, shift))


def _correct_table(
    db: Db, table: sa.Table, active: sa.ColumnElement[bool], now: datetime, rollback: timedelta
) -> None:
    columns = [
        column
        for column in table.columns
        if isinstance(column.type, UtcDateTime) and column.name not in _CALENDAR_COLUMNS
    ]
    query = sa.select(*table.primary_key, *columns).where(active, sa.or_(*(time > now for time in columns)))
    for row in db.execute(query).mappings().all():
        times: dict[str, datetime] = {column.name: row[column] for column in columns if row[column]}
        timestamps = [time for name, time in times.items() if name not in _DEADLINE_COLUMNS]
        if shift := _compute_shift(timestamps, now, rollback):
            is_row = (column == row[column] for column in table.primary_key)
            db.execute(table.update().where(*is_row).values(_shift_value(times, now, shift)))


def _compute_shift(timestamps: list[datetime], now: datetime, rollback: timedelta) -> timedelta:
    """Return how far a record's times move back. It suffices to bring each of `timestamps` to `now`."""
    shift = max(rollback, max(timestamps, default=now) - now)
    return shift if shift > CLOCK_TOLERANCE else timedelta()


def _get_fields(value: object) -> dict[str, object]:
    if isinstance(value, BaseModel):
        return dict(iter(value))  # `dict(value)` would call a field named `keys`
    return cast(dict[str, object], value) if isinstance(value, dict) else {}


def _iter_times(value: object, field: str = "") -> Iterator[tuple[str, datetime]]:
    if isinstance(value, datetime):
        yield field, value
    for name, item in _get_fields(value).items():
        yield from _iter_times(item, name)


def _shift_value(value: Any, now: datetime, shift: timedelta) -> Any:
    """Return `value` with each time after `now` moved back by `shift`, but not to before `now`."""
    if isinstance(value, datetime):
        return min(value, max(value - shift, now))
    fields = {name: _shift_value(item, now, shift) for name, item in _get_fields(value).items()}
    return value.model_copy(update=fields) if isinstance(value, BaseModel) else fields or value

"""The runs of actions. Writers are serialized, so a transaction can check a run's state and change it."""

from datetime import datetime

from ..models.actions.runs import ActionRun, RunState
from . import incidents
from .database.connection import Db, publish_on_commit
from .database.key_value import StateMap

TOPIC = "actions"

ACTIVE_RUNS = StateMap("actions/active/", ActionRun)
"""By `ActionRun.key`. They are separate from the finished runs, so that a poll reads only these."""
FINISHED_RUNS = StateMap("actions/finished/", ActionRun)


def save_run(db: Db, run: ActionRun) -> None:
    if run.state is RunState.FINISHED:
        ACTIVE_RUNS.delete(db, run.key)
        FINISHED_RUNS.put(db, run.key, run)
    else:
        ACTIVE_RUNS.put(db, run.key, run)
    publish_on_commit(db, TOPIC)


def get_run(db: Db, key: str) -> ActionRun | None:
    return ACTIVE_RUNS.get(db, key) or FINISHED_RUNS.get(db, key)


def list_active(db: Db) -> list[ActionRun]:
    return list(ACTIVE_RUNS.get_all(db).values())


def list_for_incident(db: Db, incident_id: int) -> list[ActionRun]:
    """Return the incident's runs, oldest first."""
    groups = (runs.get_group(str(incident_id)).get_all(db) for runs in (FINISHED_RUNS, ACTIVE_RUNS))
    return sorted((run for group in groups for run in group.values()), key=lambda run: run.approved_at)


def purge_runs(db: Db, before: datetime) -> int:
    """Delete the old runs of deleted incidents. While an incident exists, its runs prevent a repetition."""
    expired = [
        key
        for key, run in FINISHED_RUNS.get_all(db).items()
        if run.approved_at < before and not incidents.get_incident(db, run.incident_id)
    ]
    for key in expired:
        FINISHED_RUNS.delete(db, key)
    return len(expired)

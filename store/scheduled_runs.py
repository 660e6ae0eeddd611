"""The due time of each deployment's latest scheduled run, shared by Prefect's runs and the fallback."""

from datetime import datetime

from .database.connection import Db
from .database.key_value import StateMap

PREFECT_RUNS = StateMap("scheduled-run/prefect/", datetime)
FALLBACK_RUNS = StateMap("scheduled-run/fallback/", datetime)


def get_last_due_time(db: Db, deployment: str) -> datetime | None:
    return max(
        filter(None, (PREFECT_RUNS.get(db, deployment), FALLBACK_RUNS.get(db, deployment))), default=None
    )


def claim_for_prefect(db: Db, deployment: str, due_at: datetime) -> bool:
    """Return False if the fallback has covered `due_at`. Prefect may repeat its own runs, as in a retry."""
    if (fallback_due_at := FALLBACK_RUNS.get(db, deployment)) and due_at <= fallback_due_at:
        return False
    PREFECT_RUNS.put(db, deployment, max(due_at, PREFECT_RUNS.get(db, deployment) or due_at))
    return True


def claim_for_fallback(db: Db, deployment: str, due_at: datetime) -> bool:
    """Return False if a run that was due at `due_at` or later has already started."""
    if (last_due_at := get_last_due_time(db, deployment)) and due_at <= last_due_at:
        return False
    FALLBACK_RUNS.put(db, deployment, due_at)
    return True

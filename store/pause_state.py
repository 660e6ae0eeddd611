"""The last known paused flag of each deployment. It applies whether or not Prefect is available."""

from datetime import datetime, timedelta

from ..models.common.times import format_duration
from ..models.pause import TimedPause
from . import events
from .database.connection import Db, Store, publish_on_commit
from .database.key_value import StateKey, StateMap

TOPIC = "switches"
ENABLED_SETTINGS = StateKey("enabled-in-configuration", dict[str, bool])
DEACTIVATED_SCHEDULES = StateMap("deactivated-schedules/", list[str])
"""The sorted IDs of each paused deployment's schedules. Activating one of them resumes the deployment."""
TIMED_PAUSES = StateKey("timed-pauses", dict[str, TimedPause])
"""When to resume each deployment. Any later change of its flag deletes the entry."""
_PAUSED, _PENDING = StateMap("paused/", bool), StateMap("switch-pending/", bool)


def is_paused(db: Db, deployment: str) -> bool:
    return bool(_PAUSED.get(db, deployment))


def list_paused(db: Db) -> list[str]:
    return sorted(name for name, paused in _PAUSED.get_all(db).items() if paused)


def get_pending_changes(db: Db) -> dict[str, bool]:
    """Return the flags that were set locally and have not been sent to Prefect."""
    return _PENDING.get_all(db)


def get_resume_times(db: Db) -> dict[str, datetime]:
    return {name: pause.until for name, pause in (TIMED_PAUSES.get(db) or {}).items()}


def request_change(
    db: Db, deployment: str, paused: bool, source: str, now: datetime, duration: timedelta | None = None
) -> bool:
    """Set the flag locally, with immediate effect. Return whether it or the time of the resume changed.

    A pause with a `duration` is ended by `resume_expired`.
    """
    # Mark it pending even if it is unchanged: Prefect may have a change that has not been polled yet.
    _PENDING.put(db, deployment, paused)
    publish_on_commit(db, TOPIC)
    return _set_paused(db, deployment, paused, source, now, duration if paused else None)


def resume_expired(store: Store, now: datetime) -> None:
    """Resume each deployment whose timed pause has ended. It writes only if there is one."""
    with store.read_transaction() as db:
        if not any(until <= now for until in get_resume_times(db).values()):
            return
    with store.write_transaction() as db:
        for deployment, until in get_resume_times(db).items():
            if until <= now:
                request_change(db, deployment, False, "the end of its timed pause", now)


def confirm_change(db: Db, deployment: str, paused: bool) -> None:
    """Record that Prefect has accepted `paused`. A later, opposite request stays pending."""
    if _PENDING.get(db, deployment) == paused:
        _PENDING.delete(db, deployment)


def apply_remote_state(db: Db, deployment: str, paused: bool, now: datetime) -> None:
    """Apply the flag that Prefect reports, unless a local change is pending."""
    if _PENDING.get(db, deployment) is None and paused != is_paused(db, deployment):
        _set_paused(db, deployment, paused, "Prefect's UI or API", now)


def delete_state(db: Db, deployment: str) -> None:
    DEACTIVATED_SCHEDULES.delete(db, deployment)
    _PAUSED.delete(db, deployment)
    _PENDING.delete(db, deployment)
    _replace_timed_pause(db, deployment, None)


def _replace_timed_pause(db: Db, deployment: str, pause: TimedPause | None) -> bool:
    """Store `pause`, or delete the entry if it is None. Return whether that changed anything."""
    pauses = TIMED_PAUSES.get(db) or {}
    if pauses.pop(deployment, None) == pause:
        return False
    TIMED_PAUSES.put(db, pauses | {deployment: pause} if pause else pauses)
    return True


def _set_paused(
    db: Db, deployment: str, paused: bool, source: str, now: datetime, duration: timedelta | None = None
) -> bool:
    timed_pause = TimedPause(paused_at=now, until=now + duration) if duration else None
    if not _replace_timed_pause(db, deployment, timed_pause) and is_paused(db, deployment) == paused:
        return False
    _PAUSED.put(db, deployment, paused)
    verb = "paused" if paused else "resumed"
    text = f"{deployment} was {verb}{f' for {format_duration(duration)}' if duration else ''} from {source}."
    data = {"until": timed_pause.until.isoformat()} if timed_pause else {}
    events.add_event(db, f"switch.{verb}", deployment, text, now, by=source, **data)
    publish_on_commit(db, TOPIC)
    return True

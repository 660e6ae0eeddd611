"""Changes, which are stored as events, and the snapshots from which they are detected."""

from collections.abc import Collection
from datetime import datetime

from ..models.changes import Change, ChangeKind
from ..models.checks.instances import Instance
from ..models.snapshots.files import GlobSnapshot
from ..models.snapshots.packages import PackageLogCursor
from . import events
from .database.connection import Db
from .database.key_value import StateKey, StateMap

EVENT_TYPE = "change"
MAX_CHANGES_READ = 2000

INSTANCES = StateMap("changes/instances/", dict[str, Instance])
"""By check name."""
PULSE_SETTINGS = StateKey("changes/settings", str)
# These have a group for each host.
GLOB_SNAPSHOTS = StateMap("changes/globs/", GlobSnapshot)
FILE_TEXTS = StateMap("changes/texts/", str)
"""The masked content, by the key of the snapshot and the path."""
PACKAGE_CURSORS = StateMap("changes/packages/", PackageLogCursor)
BOOT_IDS = StateMap("changes/boots/", str)
"""By host."""


def add_change(db: Db, change: Change) -> None:
    event_type = f"{EVENT_TYPE}.{change.kind}"
    events.add_event(db, event_type, change.checks, change.summary, change.time, detail=change.detail)


def list_changes(
    db: Db, since: datetime, until: datetime, checks: Collection[str] | None = None
) -> list[Change]:
    """Return the changes that concern one of `checks`, or name no check, oldest first."""
    changes = (
        Change.model_construct(
            time=event.time,
            kind=ChangeKind(event.type.partition(".")[2]),
            summary=event.text,
            detail=event.data["detail"],
            checks=event.subjects,
        )
        for event in events.find_events(
            db, types=[EVENT_TYPE], since=since, until=until, last=MAX_CHANGES_READ
        )
    )
    matching = (change for change in changes if checks is None or change.concerns_any(checks))
    return sorted(matching, key=lambda change: change.time)

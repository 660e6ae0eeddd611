"""Records edits to `pulse.toml`."""

import tomllib
from contextlib import suppress

from ...models.changes import Change, ChangeKind
from ...models.common.times import get_utc_now
from ...models.snapshots.files import describe_edit
from ...models.snapshots.pulse_config import format_settings, summarize_edit
from ...store import StoreError, changes
from ..runtime.context import Runtime


def record_config_edit(runtime: Runtime, content: bytes) -> None:
    """Record how `content` differs from the last one. Validate it first, which registers its secrets."""
    settings = format_settings(tomllib.loads(content.decode("utf-8-sig")))
    # After a database error, the next call records this edit too.
    with suppress(StoreError), runtime.store.write_transaction() as db:
        previous = changes.PULSE_SETTINGS.get(db)
        if previous == settings:
            return
        changes.PULSE_SETTINGS.put(db, settings)
        if previous is not None:
            _, diff = describe_edit(previous, settings, context_lines=0)
            summary = f"pulse.toml was edited: {summarize_edit(previous, settings)}"
            change = Change(time=get_utc_now(), kind=ChangeKind.PULSE_CONFIG, summary=summary, detail=diff)
            changes.add_change(db, change)

"""Records a change that a person or a deploy script reports."""

from collections.abc import Sequence
from datetime import datetime

from ...models.changes import MAX_SUMMARY_LENGTH, Change, ChangeKind
from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.common.masking import mask_secrets
from ...store import changes
from ...store.checks import states
from ..runtime.context import Runtime


def record_change(runtime: Runtime, text: str, checks: Sequence[str], now: datetime) -> Change:
    """Store `text`, whose first line is the summary. Without `checks`, it concerns every check."""
    text = mask_secrets(text).strip()
    if not text:
        raise PulseError('the text of a change must not be empty; describe it, as in "deploy v1.4"')
    summary, _, detail = text.partition("\n")
    change = Change(
        time=now,
        kind=ChangeKind.MANUAL,
        summary=summary,
        detail=text if len(summary) > MAX_SUMMARY_LENGTH else detail.strip(),
        checks=tuple(dict.fromkeys(checks)),
    )
    with runtime.store.write_transaction() as db:
        # Use the raw tables: building the checks needs environment variables that a deploy script lacks.
        known_names = {*(runtime.config.checks or ()), *states.get_states(db)} if checks else set[str]()
        for name in checks:
            if name not in known_names:
                raise PulseError(format_unknown_name("check", name, sorted(known_names)))
        changes.add_change(db, change)
    return change

"""The checks' current readings, for LLM requests that no alert triggered."""

from collections.abc import Collection
from datetime import datetime

from ...models.checks.readings import Reading
from ...models.common.times import MINUTE
from ...store.checks import states
from ..runtime.context import Runtime
from .probe import probe_all


def get_current_readings(runtime: Runtime, names: Collection[str], now: datetime) -> dict[str, Reading]:
    """Return the stored readings of `names`. Probe each check whose reading is missing or stale."""
    checks = {name: check for name, check in runtime.resolved.checks.items() if name in names}
    with runtime.store.read_transaction() as db:
        stored = states.get_states(db, list(checks))
    fresh = {
        name: state.reading
        for name, check in checks.items()
        if (state := stored.get(name)) and now - state.checked_at <= check.interval + MINUTE
    }
    stale = {name: check for name, check in checks.items() if name not in fresh}
    return fresh | {result.name: result.reading for result in probe_all(runtime, stale)}

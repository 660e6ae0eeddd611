"""The liveness of Pulse itself, for a container's health check."""

from datetime import datetime

from ...models.deployment_names import PULSE
from ...models.intake.settings import EXTERNAL_TYPE
from ...store import pause_state
from ...store.checks import states
from ..pool import is_running
from ..runtime.context import Runtime


def find_health_error(runtime: Runtime, now: datetime) -> str | None:
    """Return why no checks are being run, or None. A pause is deliberate, so it is not an error."""
    if not is_running(runtime):
        return "Pulse is not running."
    with runtime.store.read_transaction() as db:
        is_paused = pause_state.is_paused(db, PULSE)
        check_states = [
            state for state in states.get_brief_states(db).values() if state.type != EXTERNAL_TYPE
        ]
    if check_states and not is_paused and all(state.is_stale(now) for state in check_states):
        return "Pulse is running, but the reading of every check is stale."
    return None

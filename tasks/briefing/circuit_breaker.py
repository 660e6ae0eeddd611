"""Resets a collector's circuit breaker, for the CLI, chat and the Prefect UI."""

from datetime import datetime

from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...store import Db, events
from ...store.briefing import circuit_breakers
from ..runtime.context import Runtime


def reset_breaker(runtime: Runtime, db: Db, name: str, now: datetime, *, by: str) -> str:
    """Return a confirmation message. `name` is case-insensitive; raise `PulseError` if it is unknown."""
    collectors, raw_name = runtime.config.collectors, name.strip()
    matches = (key for key in collectors if key.casefold() == raw_name.casefold())
    if (collector := raw_name if raw_name in collectors else next(matches, None)) is None:
        raise PulseError(f"there is no collector {raw_name!r}{format_suggestion(raw_name, collectors)}")
    if not circuit_breakers.get_breaker(db, collector).failures:
        return f"The circuit breaker of {collector} is already closed."
    circuit_breakers.close_breaker(db, collector)
    events.add_event(db, "breaker.reset", collector, f"Circuit breaker reset by {by}.", now, by=by)
    return f"The circuit breaker of {collector} is reset. The next briefing runs it again."

"""Checks as users see them: the current state, with history."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from ...models.brain.diagnoses import Diagnosis
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.common.times import DAY, HOUR
from ...models.deployment_names import PULSE
from ...models.events import Event
from ...models.incidents.incident import CheckState, Incident
from ...models.intake.settings import EXTERNAL_TYPE
from ...models.logs.patterns import LogPattern
from ...models.metrics.history import Rollup, Uptime, floor_time
from ...store import events, logs
from ...store.brain import diagnoses
from ...store.metrics import history
from ..runtime.context import Runtime
from .history import get_uptime
from .incident_reports import IncidentSummary, list_incidents
from .status import StatusSnapshot
from .why import explain_check

MAX_LISTED_INCIDENTS, MAX_LISTED_PATTERNS, MAX_LISTED_EVENTS = 10, 20, 15

CONDITIONS = ("critical", "error", "unknown", "stale", "warn", "pending", "maintenance", "ok")
"""What a user is shown as the state of a check, worst first."""


@dataclass(frozen=True)
class CheckSummary:
    name: str
    type: str
    service: str
    condition: str
    """One of `CONDITIONS`. A reading that is not current is `stale`, whatever its status."""
    state: CheckState | None
    incident: Incident | None

    @property
    def is_failing(self) -> bool:
        return self.condition in ("critical", "error", "unknown")


@dataclass(frozen=True)
class CheckReport:
    summary: CheckSummary
    uptime: dict[str, Uptime]
    incidents: list[IncidentSummary]
    patterns: list[LogPattern]
    explanation: list[str]
    """What `pulse why` says about the current state."""
    events: list[Event]
    """The latest events, oldest first."""
    diagnosis: Diagnosis | None
    """The latest one. A log check has diagnoses, but no incidents that would show them."""


def list_check_summaries(runtime: Runtime, status: StatusSnapshot) -> list[CheckSummary]:
    """Return every configured or recorded check, worst first."""
    names = status.checks.keys() | runtime.resolved.checks.keys()
    summaries = [_summarize_check(runtime, status, name) for name in names]
    return sorted(summaries, key=lambda item: (CONDITIONS.index(item.condition), item.name.casefold()))


def get_check_report(runtime: Runtime, status: StatusSnapshot, name: str) -> CheckReport:
    known_names = status.checks.keys() | runtime.resolved.checks.keys()
    recent_incidents = list_incidents(runtime, status.now, MAX_LISTED_INCIDENTS, check=name)
    if name not in known_names and not recent_incidents:
        raise PulseError(format_unknown_name("check", name, known_names))
    with runtime.store.read_transaction() as db:
        patterns = logs.list_patterns(db, name, MAX_LISTED_PATTERNS)
        recent_events = events.find_events(db, about=name, last=MAX_LISTED_EVENTS)
        diagnosis = diagnoses.get_latest(db, name)
    summary = _summarize_check(runtime, status, name)
    uptime, explanation = get_uptime(runtime, name, status.now), list(explain_check(name, status))
    return CheckReport(summary, uptime, recent_incidents, patterns, explanation, recent_events, diagnosis)


def get_last_day(runtime: Runtime, names: Sequence[str], now: datetime) -> dict[str, list[Rollup]]:
    """Return 24 hourly rollups for each of `names`, ending with the current hour. Missing ones are empty."""
    starts = [floor_time(now - DAY, HOUR) + hours * HOUR for hours in range(1, 25)]
    stored: dict[str, dict[datetime, Rollup]] = defaultdict(dict)
    with runtime.store.read_transaction() as db:
        for rollup in history.list_rollups(db, names, starts[0], now):
            stored[rollup.check][rollup.start] = rollup
    return {
        name: [stored[name].get(start) or Rollup(name, start, start) for start in starts] for name in names
    }


def _summarize_check(runtime: Runtime, status: StatusSnapshot, name: str) -> CheckSummary:
    check, state = runtime.resolved.checks.get(name), status.checks.get(name)
    if not state:
        condition = "pending" if status.is_running and check else "stale"
    elif not status.is_running or (state.type != EXTERNAL_TYPE and _is_outdated(status, state)):
        condition = "stale"
    elif state.reading.status is not Status.OK and runtime.config.find_maintenance(name, status.now):
        condition = "maintenance"
    else:
        condition = state.reading.status.value
    check_type = state.type if state else check.type if check else ""
    return CheckSummary(
        name, check_type, check.service if check else "", condition, state, status.incidents.get(name)
    )


def _is_outdated(status: StatusSnapshot, state: CheckState) -> bool:
    return PULSE in status.paused or state.is_stale(status.now)

"""The user's Prefect flow runs, and which deployments and flows are failing as a result."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime

from ..common.base import Model
from ..common.masking import mask_prefix
from ..common.text import truncate_text
from ..common.times import DAY, MINUTE

CURSOR_OVERLAP = 10 * MINUTE
"""Each probe reads this period again, for late commits and for clocks that differ between hosts."""
FIRST_LOOKBACK = DAY
MAX_TEXT_LENGTH = 300

_Line = Annotated[
    str,
    AfterValidator(
        lambda text: truncate_text(" ".join(mask_prefix(text, MAX_TEXT_LENGTH).split()), MAX_TEXT_LENGTH)
    ),
]


class FlowRunState(Model):
    id: str
    type: str
    timestamp: AwareDatetime
    message: _Line | None = None


class FlowRun(Model):
    """The fields that Pulse uses of a flow run in Prefect's REST API."""

    id: str
    name: _Line
    flow_id: str
    deployment_id: str | None = None
    tags: tuple[str, ...] = ()
    state: FlowRunState
    next_scheduled_start_time: AwareDatetime | None = None

    @property
    def source_id(self) -> str:
        """The id of its deployment, or of its flow if it has none."""
        return self.deployment_id or self.flow_id

    @property
    def due_at(self) -> datetime:
        """When a scheduled run should start, or when a pending run was submitted."""
        return (self.state.type == "SCHEDULED" and self.next_scheduled_start_time) or self.state.timestamp


class FailingSource(Model):
    """A deployment or flow with a failed run, and no completed run since."""

    label: _Line
    run: FlowRun
    """The latest failed run."""
    run_count: int = 1
    log_lines: tuple[str, ...] = ()
    is_reported: bool = False
    """Whether an incident includes it. Until then it cannot recover, so that no failure goes unnotified."""


class RunCursor(Model):
    scope: str
    """A hash of the server and the filters. A cursor of another scope is discarded."""
    read_at: datetime | None = None
    seen_states: dict[str, datetime] = {}
    """The timestamp of each failed state within `CURSOR_OVERLAP`, by its id."""
    failing: dict[str, FailingSource] = {}
    """By `FlowRun.source_id`."""

    def get_start_time(self, now: datetime) -> datetime:
        return min(self.read_at, now) - CURSOR_OVERLAP if self.read_at else now - FIRST_LOOKBACK

    def select_new_runs(self, runs: Iterable[FlowRun], now: datetime) -> list[FlowRun]:
        """Return the `runs` whose failed state is new, oldest first."""
        start_time = self.get_start_time(now)
        unseen = {run.state.id: run for run in runs if run.state.id not in self.seen_states}
        recent = (run for run in unseen.values() if run.state.timestamp >= start_time)
        return sorted(recent, key=lambda run: run.state.timestamp)

    def with_runs(self, new_runs: list[FlowRun], labels: Mapping[str, str], now: datetime) -> RunCursor:
        """Advance to `now`. A run whose source is not in `labels` is ignored."""
        failing = dict(self.failing)
        for run in new_runs:
            if run.source_id not in labels:
                continue
            previous = failing.get(run.source_id)
            failing[run.source_id] = FailingSource(
                label=labels[run.source_id],
                run=previous.run if previous and previous.run.state.timestamp > run.state.timestamp else run,
                run_count=previous.run_count + 1 if previous else 1,
                # A failure from before the first probe is reported only if it has not recovered.
                is_reported=previous.is_reported if previous else self.read_at is None,
            )
        seen = self.seen_states | {run.state.id: run.state.timestamp for run in new_runs}
        seen = {key: timestamp for key, timestamp in seen.items() if timestamp >= now - CURSOR_OVERLAP}
        return RunCursor(scope=self.scope, read_at=now, seen_states=seen, failing=failing)

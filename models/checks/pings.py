"""A job's pings, and how each one changes the job's stored state."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AfterValidator

from ..common.base import Model
from ..common.masking import mask_prefix
from ..common.text import truncate_text
from ..common.times import HOUR

MAX_MESSAGE_LENGTH = 2000
MAX_OUTPUT_LENGTH = 10_000
MAX_CONCURRENT_RUNS = 100
MAX_RECENT_DURATIONS = 10
MAX_ROUTINE_EVENTS_PER_HOUR, MAX_EVENTS_PER_HOUR = 12, 120
"""For each job, so that a frequent one does not displace other events from the log."""
_REPLACED_RUN_ID = "replaced"


def _mask_and_truncate(limit: int) -> AfterValidator:
    def validate_text(text: str) -> str:
        masked = mask_prefix(text, limit).strip() if text else ""
        return truncate_text(masked, limit)

    return AfterValidator(validate_text)


class PingKind(StrEnum):
    START = "start"
    END = "end"
    LOG = "log"


class Ping(Model):
    at: datetime
    kind: PingKind = PingKind.END
    exit_code: int = 0
    message: Annotated[str, _mask_and_truncate(MAX_MESSAGE_LENGTH)] = ""
    output: Annotated[str, _mask_and_truncate(MAX_OUTPUT_LENGTH)] = ""
    """The request body."""
    run_id: str = ""
    """Pairs a start with its end when runs overlap."""
    duration_s: float | None = None
    """The duration that the job itself measured. It overrides the time since the start ping."""
    latency_ms: float | None = None

    @property
    def summary(self) -> str:
        """`message`, or else the last line of `output`, where a program usually prints its result."""
        return self.message or truncate_text(self.output.rpartition("\n")[2].strip(), 200)


class FinishedRun(Model):
    """The result of an end ping. `message` was masked in the `Ping`."""

    at: datetime
    exit_code: int = 0
    message: str = ""
    duration_s: float | None = None
    latency_ms: float | None = None


class StartedRun(Model):
    at: datetime
    is_reported: bool = False
    """Whether a probe has reported the run as unfinished. If so, the end of any run discards it."""


class JobState(Model):
    ping_count: int = 0
    run_count: int = 0
    started_runs: dict[str, StartedRun] = {}
    """The unfinished runs, by run id."""
    recent_durations_s: tuple[float | None, ...] = ()
    """Of the latest finished runs, oldest first."""
    failure: FinishedRun | None = None
    """The latest failed run. It is kept after a success until a probe has reported it."""
    failure_reported_at: datetime | None = None
    event_window_start: datetime | None = None
    event_count: int = 0
    """The number of events in the hour from `event_window_start`."""

    def apply_ping(self, ping: Ping) -> tuple[Self, FinishedRun | None]:
        """Return the state after `ping`, and the run that it ends, if any."""
        changes: dict[str, object] = {"ping_count": self.ping_count + 1}
        run = None
        if ping.kind is PingKind.START:
            changes["started_runs"] = self._add_started_run(ping)
        elif ping.kind is PingKind.END:
            run, changes["started_runs"] = self._finish_run(ping)
            changes["run_count"] = self.run_count + 1
            changes["recent_durations_s"] = (*self.recent_durations_s, run.duration_s)[-MAX_RECENT_DURATIONS:]
            if run.exit_code:
                changes |= {"failure": run, "failure_reported_at": None}
        return self.model_copy(update=changes), run

    def reserve_event(self, now: datetime, *, is_routine: bool) -> Self | None:
        """Return the state with one more event counted, or None if the hourly limit is reached."""
        if not (self.event_window_start and timedelta() <= now - self.event_window_start < HOUR):
            return self.model_copy(update={"event_window_start": now, "event_count": 1})
        if self.event_count < (MAX_ROUTINE_EVENTS_PER_HOUR if is_routine else MAX_EVENTS_PER_HOUR):
            return self.model_copy(update={"event_count": self.event_count + 1})
        return None

    def _add_started_run(self, ping: Ping) -> dict[str, StartedRun]:
        runs = dict(self.started_runs)
        # A job that restarts in a loop must still time out, so its earliest start is kept.
        if previous := runs.pop(ping.run_id, None):
            runs.setdefault(_REPLACED_RUN_ID, previous)
        if len(runs) < MAX_CONCURRENT_RUNS:
            runs[ping.run_id] = StartedRun(at=ping.at)
        return runs

    def _finish_run(self, ping: Ping) -> tuple[FinishedRun, dict[str, StartedRun]]:
        """Return the finished run and the remaining ones. An end without a run id ends all runs."""
        runs = dict(self.started_runs)
        started, duration_s = runs.pop(ping.run_id, None) or runs.pop("", None), ping.duration_s
        if started and duration_s is None:
            duration_s = round(max((ping.at - started.at).total_seconds(), 0), 3)
        runs.pop(_REPLACED_RUN_ID, None)
        remaining = {run_id: run for run_id, run in runs.items() if ping.run_id and not run.is_reported}
        run = FinishedRun(
            at=ping.at,
            exit_code=ping.exit_code,
            message=ping.summary,
            duration_s=duration_s,
            latency_ms=ping.latency_ms,
        )
        return run, remaining

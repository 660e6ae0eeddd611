"""The state of each `ping` check's job, its output and its generated token."""

from collections.abc import Sequence
from datetime import datetime
from uuid import uuid4

from ...models.checks.pings import MAX_OUTPUT_LENGTH, FinishedRun, JobState, Ping, PingKind
from ...models.common.times import SECOND, format_duration
from .. import events
from ..database.connection import Db
from ..database.key_value import StateMap

LATEST_RUNS = StateMap("ping/", FinishedRun)
JOB_STATES = StateMap("ping-job/", JobState)
WAIT_STARTS = StateMap("ping-awaited/", datetime)
OUTPUTS = StateMap("ping-output/", str)
"""The body of the latest end ping, of the latest failure, and those of recent start and log pings."""
RUN_OUTPUTS, FAILURE_OUTPUTS, LOG_OUTPUTS = (OUTPUTS.get_group(group) for group in ("run", "failure", "log"))
REVISIONS = StateMap("ping-revision/", tuple[int, bool])
"""The ping count, and whether a failure awaits a probe. It is small, because the monitor polls it."""
GENERATED_TOKENS = StateMap("ping-token/", str)


def record_pings(db: Db, pings: Sequence[tuple[str, Ping]]) -> None:
    """Apply each ping to the job of that name, in order. Each job's state is read and written once."""
    names = {name for name, _ in pings}
    states, latest_runs = JOB_STATES.get_many(db, names), LATEST_RUNS.get_many(db, names)
    finished_runs: dict[str, FinishedRun] = {}
    outputs: dict[str, str] = {}
    for name, ping in pings:
        previous_run = finished_runs.get(name) or latest_runs.get(name)
        state, run = (states.get(name) or JobState()).apply_ping(ping)
        if run:
            finished_runs[name], outputs[f"run/{name}"] = run, ping.output
            if run.exit_code:
                outputs[f"failure/{name}"] = ping.output
        elif ping.output:
            job_log = outputs.get(f"log/{name}") or LOG_OUTPUTS.get(db, name) or ""
            entry = f"[{ping.at:%Y-%m-%d %H:%M:%S %Z}] {ping.output}\n"
            outputs[f"log/{name}"] = (job_log + entry)[-MAX_OUTPUT_LENGTH:]
        is_outcome_change = run and (run.exit_code or (previous_run and previous_run.exit_code))
        if counted_state := state.reserve_event(ping.at, is_routine=not is_outcome_change):
            _add_ping_event(db, name, ping, run)
        states[name] = counted_state or state
    revisions = {
        name: (state.ping_count, bool(state.failure and not state.failure_reported_at))
        for name, state in states.items()
    }
    JOB_STATES.put_many(db, states)
    LATEST_RUNS.put_many(db, finished_runs)
    OUTPUTS.put_many(db, outputs)
    REVISIONS.put_many(db, revisions)


def record_wait_start(db: Db, name: str, now: datetime) -> None:
    WAIT_STARTS.put(db, name, now)
    events.add_event(db, "ping.awaited", name, f"Waiting for the first ping of {name}.", now)


def generate_token(db: Db, name: str, now: datetime) -> str:
    """Replace the check's token with a random UUID, the format that Healthchecks' clients require."""
    GENERATED_TOKENS.put(db, name, token := str(uuid4()))
    events.add_event(db, "ping.url_generated", name, f"A new ping URL was generated for {name}.", now)
    return token


def _add_ping_event(db: Db, name: str, ping: Ping, run: FinishedRun | None) -> None:
    suffix = f": {ping.summary}" if ping.summary else "."
    if run is None:
        verb = "started" if ping.kind is PingKind.START else "logged"
        events.add_event(db, f"ping.{verb}", name, f"The job {name} {verb}{suffix}", ping.at)
        return
    outcome = f"failed with exit {run.exit_code}" if run.exit_code else "succeeded"
    data: dict[str, float] = {"exit_code": run.exit_code}
    if run.duration_s is not None:
        outcome += f" after {format_duration(run.duration_s * SECOND)}"
        data["duration_seconds"] = run.duration_s
    events.add_event(db, "ping.received", name, f"The job {name} {outcome}{suffix}", ping.at, **data)

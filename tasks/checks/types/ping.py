"""Fails when a job has not sent a ping in time, has reported a failure, or ran for too long or too short."""

from datetime import datetime, timedelta
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ....models.checks.ping_tokens import PingSlug, PingToken
from ....models.checks.pings import FinishedRun, JobState
from ....models.checks.readings import Reading, Status
from ....models.common.home import Home
from ....models.common.masking import register_secret
from ....models.common.times import HOUR, MAX_DURATION, MINUTE, SECOND, Duration, Zone, format_duration
from ....models.schedules.job_schedules import JobSchedule, get_next_run_time
from ....store import Db
from ....store.checks import pings, states
from ..base import Check, InspectionTool, ProbeContext
from ..failures import CheckFailure, build_reading, normalize_cause, require_threshold_order, tail_log

OUTPUT_TAIL_LINES, MESSAGE_OUTPUT_LINES = 20, 8
MIN_STRONG_TOKEN_LENGTH = 10


class PingCheck(Check):
    """For this type, `every` is the job's interval, not the probe interval."""

    inspection_tool = InspectionTool(
        "job_output", "The output that a job sent with its latest run, its latest failure and its log pings."
    )
    needs_store = True
    delayed_metrics = ("duration_seconds", "latency_ms")

    confirmations: Annotated[int, Field(ge=1, le=20)] = 1
    """The number of consecutive probes that confirm a failure or a recovery."""
    schedule: JobSchedule | None = None
    """The job's cron or systemd `OnCalendar` expression, instead of `every`."""
    timezone: Zone | None = None
    """The time zone of `schedule`. Default: that of the configuration."""
    grace: Duration | None = None
    """The allowed delay. Default: a tenth of `every`, at least one minute; one hour with `schedule`."""
    max_duration: Duration | None = None
    """Fail if a run takes longer from its start ping. Default: an unfinished run fails after `grace`."""
    min_duration: Duration | None = None
    """Fail if a run ends sooner after its start ping."""
    token: PingToken | None = None
    """The secret in the ping URL, such as a Healthchecks UUID. Default: `pulse ping --url` generates one."""
    slug: PingSlug | None = None
    """The check's name in `/ping/PING_KEY/SLUG`, or its endpoint key in Gatus's push URL."""

    _validate_durations = require_threshold_order("min_duration", "max_duration")

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if ("every" in self.model_fields_set) == (self.schedule is not None):
            raise ValueError(
                'set exactly one of every = "24h" and schedule = "30 2 * * *" for the job that sends pings; '
                'to ping a host, use type = "icmp"'
            )
        return self

    @property
    def interval(self) -> timedelta:
        return min(self.every, MINUTE)

    @property
    def grace_period(self) -> timedelta:
        return self.grace or (HOUR if self.schedule else max(self.every / 10, MINUTE))

    def list_warnings(self, home: Home) -> list[str]:
        if self.token and len(self.token.get_secret_value()) < MIN_STRONG_TOKEN_LENGTH:
            return [f"token has fewer than {MIN_STRONG_TOKEN_LENGTH} characters, so it can be guessed"]
        return []

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        groups = {"run": pings.RUN_OUTPUTS, "failure": pings.FAILURE_OUTPUTS, "log pings": pings.LOG_OUTPUTS}
        with probe.store.read_transaction() as db:
            labels = {group.get(db, probe.name): label for label, group in groups.items()}
        sections = [f"Output of the latest {label}:\n{output}" for output, label in labels.items() if output]
        return "\n\n".join(sections) or "The job has sent no output."

    def run_probe(self, probe: ProbeContext) -> Reading:
        with probe.store.read_transaction() as db:
            register_secret(pings.GENERATED_TOKENS.get(db, probe.name) or "")  # a proxy's log may contain it
            run, job = (
                pings.LATEST_RUNS.get(db, probe.name),
                pings.JOB_STATES.get(db, probe.name) or JobState(),
            )
            since = run.at if run else pings.WAIT_STARTS.get(db, probe.name)
            unreported_failure = _find_unreported_failure(db, probe, job)
            failed_run = run if run and run.exit_code else unreported_failure
            output = pings.FAILURE_OUTPUTS.get(db, probe.name) if failed_run else None
        if since is None:
            since = probe.now
            if not probe.dry_run:
                with probe.store.write_transaction() as db:
                    pings.record_wait_start(db, probe.name, since)

        # The first probe after a start evaluates only the latest run.
        new_run_count = job.run_count - probe.saved_state.get("run_count", job.run_count - 1)
        probe.saved_state["run_count"] = job.run_count
        due = self._get_due_time(probe, since)
        failures = [
            *([_describe_failed_run(failed_run, run, probe.now)] if failed_run else []),
            *self._list_unfinished_runs(job, probe.now),
        ] or self._list_schedule_failures(probe, job, run, since, due)
        if not failed_run:
            failures += self._list_duration_failures(job.recent_durations_s[-max(new_run_count, 1) :])
        if not probe.dry_run:
            self._mark_reported(probe, job, unreported_failure)

        run_metrics = {"duration_seconds": run.duration_s, "latency_ms": run.latency_ms} if run else {}
        run_metrics = {name: value for name, value in run_metrics.items() if value is not None}
        # Anomaly detection samples once an interval. Repeating an older run would imply a variance of zero.
        is_recent = probe.now - since <= 1.25 * self.interval
        metrics = (run_metrics if is_recent else {}) | {
            "age_hours": round(max(probe.now - since, timedelta()) / HOUR, 2)
        }
        data: dict[str, Any] = {
            "due": due,
            "last_ping": run and run.at,
            "exit_code": failed_run.exit_code if failed_run else run and run.exit_code,
            "running": len(job.started_runs),
            "ping_count": job.ping_count,
        }
        if output_lines := tail_log(output or "", OUTPUT_TAIL_LINES):
            data["output"] = output_lines
        ok_message = _format_ok_message(probe, job, run, due)
        reading = build_reading(failures, ok_message, data | run_metrics | metrics, metrics)
        if output_lines and not reading.message.endswith("\n".join(output_lines)):
            lines = [reading.message, "The output ends:", *output_lines[-MESSAGE_OUTPUT_LINES:]]
            return reading.model_copy(update={"message": "\n".join(lines)})
        return reading

    def _get_due_time(self, probe: ProbeContext, since: datetime) -> datetime:
        if self.schedule:
            run_time = get_next_run_time(self.schedule, since.astimezone(self.timezone or probe.zone))
            return run_time or since + MAX_DURATION
        return since + self.every

    def _list_schedule_failures(
        self, probe: ProbeContext, job: JobState, run: FinishedRun | None, since: datetime, due: datetime
    ) -> list[CheckFailure]:
        deadline = due + self.grace_period
        # A run that started in time has until `max_duration` to end.
        is_running = self.max_duration and any(item.at <= deadline for item in job.started_runs.values())
        if probe.now > deadline and not is_running:
            schedule = self.schedule and self.schedule.replace("\n", "; ")
            frequency = f"on the schedule {schedule}" if schedule else f"every {format_duration(self.every)}"
            delay = format_duration(probe.now - due)
            text = f"{_format_last_ping(probe, run)}, expected {frequency}; it is {delay} late"
            return [CheckFailure(Status.ERROR, text, "late" if run else "never pinged")]
        if since > probe.now + self.grace_period:  # a missed run would go unnoticed until that time
            event = "the last ping" if run else "the start of the wait for a ping"
            text = f"{event} is dated {format_duration(since - probe.now)} in the future; check the clock"
            return [CheckFailure(Status.UNKNOWN, text, "dated in the future")]
        return []

    def _list_overdue_run_ids(self, job: JobState, now: datetime) -> list[str]:
        timeout = self.max_duration or self.grace_period
        return [run_id for run_id, run in job.started_runs.items() if now - run.at > timeout]

    def _list_unfinished_runs(self, job: JobState, now: datetime) -> list[CheckFailure]:
        if not (run_ids := self._list_overdue_run_ids(job, now)):
            return []
        age = format_duration(now - min(job.started_runs[run_id].at for run_id in run_ids))
        key, timeout = (
            ("max_duration", self.max_duration) if self.max_duration else ("grace", self.grace_period)
        )
        text = f"the job started {age} ago and has not finished ({key} is {format_duration(timeout)})"
        return [CheckFailure(Status.ERROR, text, "not finished")]

    def _list_duration_failures(self, durations_s: tuple[float | None, ...]) -> list[CheckFailure]:
        durations = [duration_s * SECOND for duration_s in durations_s if duration_s is not None]
        if self.max_duration and (max_observed := max(durations, default=timedelta())) > self.max_duration:
            limit = format_duration(self.max_duration)
            text = f"the job took {format_duration(max_observed)} (max_duration is {limit})"
            return [CheckFailure(Status.ERROR, text, "too slow")]
        if self.min_duration and (shortest := min(durations, default=timedelta.max)) < self.min_duration:
            limit = format_duration(self.min_duration)
            text = f"the job took only {format_duration(shortest)} (min_duration is {limit})"
            return [CheckFailure(Status.ERROR, text, "too fast")]
        if (self.min_duration or self.max_duration) and durations_s and not durations:
            text = "the job sent no start ping, so its duration cannot be checked"
            return [CheckFailure(Status.WARN, text, "no start ping")]
        return []

    def _mark_reported(self, probe: ProbeContext, job: JobState, failure: FinishedRun | None) -> None:
        """Record that this probe reports `failure` and the overdue runs, so that a success may clear them."""
        overdue_runs = {
            run_id: job.started_runs[run_id] for run_id in self._list_overdue_run_ids(job, probe.now)
        }
        if not failure and all(run.is_reported for run in overdue_runs.values()):
            return
        with probe.store.write_transaction() as db:
            job = pings.JOB_STATES.get(db, probe.name) or job  # a ping may have arrived during the probe
            changes: dict[str, object] = {
                "started_runs": {
                    run_id: run.model_copy(update={"is_reported": True})
                    if overdue_runs.get(run_id) == run
                    else run
                    for run_id, run in job.started_runs.items()
                }
            }
            if failure and job.failure == failure:
                changes["failure_reported_at"] = probe.now
            pings.JOB_STATES.put(db, probe.name, job.model_copy(update=changes))


def _find_unreported_failure(db: Db, probe: ProbeContext, job: JobState) -> FinishedRun | None:
    """Return the failed run that no stored reading has reported, even if a success has followed it."""
    if probe.dry_run or not job.failure:
        return None
    if job.failure_reported_at is None:
        return job.failure
    if "run_count" in probe.saved_state:
        return None
    # The previous process may have been killed between its probe and the storing of that reading.
    stored_state = states.get_states(db, [probe.name]).get(probe.name)
    return job.failure if stored_state and stored_state.checked_at < job.failure_reported_at else None


def _describe_failed_run(run: FinishedRun, latest_run: FinishedRun | None, now: datetime) -> CheckFailure:
    age, suffix = format_duration(max(now - run.at, timedelta())), run.message and f": {run.message}"
    recovery = " (a later run succeeded)" if latest_run and not latest_run.exit_code else ""
    text = f"the job failed with exit {run.exit_code}, {age} ago{recovery}{suffix}"
    return CheckFailure(Status.ERROR, text, f"exit {run.exit_code}{normalize_cause(suffix)}")


def _format_last_ping(probe: ProbeContext, run: FinishedRun | None) -> str:
    if run is None:
        return f"no `pulse ping {probe.name}` received yet"
    return f"the last ping came {format_duration(max(probe.now - run.at, timedelta()))} ago"


def _format_ok_message(probe: ProbeContext, job: JobState, run: FinishedRun | None, due: datetime) -> str:
    text = _format_last_ping(probe, run)
    if run is None:
        text += f"; the first is due by {due.astimezone(probe.zone):%Y-%m-%d %H:%M}"
    else:
        text += (
            "" if run.duration_s is None else f", after a run of {format_duration(run.duration_s * SECOND)}"
        )
        text += run.message and f": {run.message}"
    if started_at := min((item.at for item in job.started_runs.values()), default=None):
        return f"running for {format_duration(max(probe.now - started_at, timedelta()))}; {text}"
    return text


CHECK = PingCheck

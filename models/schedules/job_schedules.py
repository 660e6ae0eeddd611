"""The schedule of a job that sends pings: a cron expression, or systemd `OnCalendar` expressions."""

from datetime import UTC, datetime
from typing import Annotated

from cronsim import CronSim
from pydantic import AfterValidator, StringConstraints
lazy from oncalendar import OnCalendar, OnCalendarError

from .schedule import validate_cron

_VALIDATION_START = datetime(2024, 1, 1, tzinfo=UTC)


def _is_cron(schedule: str) -> bool:
    """`OnCalendar` has at most four fields in a line: weekday, date, time and time zone."""
    return schedule.startswith("@") or ("\n" not in schedule and len(schedule.split()) >= 5)


def _validate_job_schedule(value: str) -> str:
    schedule = "\n".join(line.strip() for line in value.splitlines() if line.strip())
    if _is_cron(schedule):
        return validate_cron(schedule)
    try:
        next(OnCalendar(schedule, _VALIDATION_START))
    except (OnCalendarError, ValueError, OSError, StopIteration) as error:
        reason = str(error).lower() or "it matches no date"
        raise ValueError(
            f'{value!r} is not a cron schedule like "30 2 * * 1-5", or an OnCalendar one like '
            f'"Mon..Fri 02:30": {reason}'
        ) from None
    return schedule


JobSchedule = Annotated[str, StringConstraints(max_length=1000), AfterValidator(_validate_job_schedule)]


def get_next_run_time(schedule: str, after: datetime) -> datetime | None:
    """Return the next run time in UTC, or None if there is none. `after` has the schedule's time zone."""
    run_times = CronSim(schedule, after) if _is_cron(schedule) else OnCalendar(schedule, after)
    run_time = next(run_times, None)
    return run_time and run_time.astimezone(UTC)

"""Deployment schedules, which Prefect's scheduler executes."""

from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta
from itertools import count, takewhile
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, model_validator

from ..common.base import ConfigSection, Model
from ..common.times import DAY, MINUTE, SECOND, DailyWindow, Duration, TimeOfDay

MIN_INTERVAL = SECOND
_MIN_CRON_INTERVAL = 5 * MINUTE
_ANCHOR_DAY = date(2024, 1, 1)
"""Fixed, so that registering a deployment again does not shift its run times."""
_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@midnight": "0 0 * * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def validate_cron(value: str) -> str:
    expression = _CRON_ALIASES.get(value.strip().lower(), " ".join(value.split()))
    try:
        if len(expression.split()) != 5:
            raise CronSimError("expected five fields")
        next(CronSim(expression, datetime.combine(_ANCHOR_DAY, time(), UTC)))
    except (CronSimError, StopIteration) as error:
        reason = str(error).lower() or "it matches no date"
        raise ValueError(f'{value!r} is not a cron schedule like "30 2 * * 1-5": {reason}') from None
    return expression


Cron = Annotated[str, AfterValidator(validate_cron)]


class Schedule(Model):
    when: str | timedelta
    """A cron expression or an interval."""
    timezone: str
    anchor: time = time()
    """The time of day at which an interval starts."""

    @property
    def origin(self) -> datetime:
        return datetime.combine(_ANCHOR_DAY, self.anchor, ZoneInfo(self.timezone))

    def list_run_times(self, start: datetime, end: datetime) -> list[datetime]:
        """Return the run times after `start` and up to `end`, in UTC."""
        if isinstance(when := self.when, timedelta):
            origin = self.origin.astimezone(UTC)
            times = (origin + when * step for step in count((start - origin) // when + 1))
        else:
            local_times = CronSim(when, start.astimezone(ZoneInfo(self.timezone)))
            times = (run_time.astimezone(UTC) for run_time in local_times)
        return list(takewhile(lambda run_time: run_time <= end, times))


def build_cron_schedules(expression: str, zone: ZoneInfo) -> tuple[Schedule, ...]:
    return (Schedule(when=expression, timezone=zone.key or "UTC"),)


def build_daily_schedules(at: time | tuple[time, ...], zone: ZoneInfo) -> tuple[Schedule, ...]:
    """Return the fewest cron schedules that run daily at the wall-clock times `at`."""
    hours_by_minute: dict[int, list[int]] = defaultdict(list)
    times = (at,) if isinstance(at, time) else at
    for run_time in sorted({run_time.replace(second=0) for run_time in times}):
        hours_by_minute[run_time.minute].append(run_time.hour)
    minutes_by_hours: dict[str, list[int]] = defaultdict(list)
    for minute, hours in sorted(hours_by_minute.items()):
        minutes_by_hours[",".join(map(str, hours))].append(minute)
    crons = (f"{','.join(map(str, minutes))} {hours} * * *" for hours, minutes in minutes_by_hours.items())
    return tuple(schedule for cron in crons for schedule in build_cron_schedules(cron, zone))


def build_interval_schedules(
    every: timedelta, hours: DailyWindow | None, zone: ZoneInfo
) -> tuple[Schedule, ...]:
    """Return schedules for the interval `every`. With `hours`, each day's first run is at their start."""
    if hours is None:
        return (Schedule(when=every, timezone=zone.key or "UTC"),)
    zone = hours.timezone or zone
    if every % MINUTE or not _MIN_CRON_INTERVAL <= every <= DAY:
        return (Schedule(when=every, timezone=zone.key or "UTC", anchor=hours.start),)
    start, end = hours.model_copy(update={"timezone": None}).get_bounds(_ANCHOR_DAY, UTC)
    times = takewhile(lambda run_time: run_time < end, (start + every * step for step in count()))
    return build_daily_schedules(tuple(run_time.time() for run_time in times), zone)


def _coerce_times(value: object) -> object:
    return [value] if isinstance(value, str | time) else value


class ScheduleSettings(ConfigSection):
    at: Annotated[tuple[TimeOfDay, ...], BeforeValidator(_coerce_times)] = ()
    """One or more times of day."""
    every: Duration | None = None
    """The interval between runs."""
    cron: Cron | None = None
    """A cron expression. Set exactly one of `at`, `every` and `cron`."""

    @model_validator(mode="after")
    def _validate_single_trigger(self) -> Self:
        if sum(map(bool, (self.at, self.every, self.cron))) != 1:
            raise ValueError('set exactly one of at = "08:00", every = "6h" or cron = "0 8 * * 1"')
        if self.every and self.every < MIN_INTERVAL:
            raise ValueError("every must be at least 1 second")
        return self

    def build_schedules(self, zone: ZoneInfo) -> tuple[Schedule, ...]:
        if self.every:
            return build_interval_schedules(self.every, None, zone)
        return build_cron_schedules(self.cron, zone) if self.cron else build_daily_schedules(self.at, zone)

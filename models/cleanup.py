"""The `[cleanup]` settings, the report for each cache, and the rule for sending a notification."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, field_validator

from .common.base import ConfigSection, Model, coerce_to_list, normalize_case
from .common.masking import Masked
from .common.quantities import Size, format_size
from .common.run_result import RunResult
from .common.times import DAY, Duration, format_duration
from .schedules.schedule import Cron

CacheName = Annotated[Literal["brew", "npm", "pip", "chrome", "playwright"], BeforeValidator(normalize_case)]


class CleanupSettings(ConfigSection):
    delete: Annotated[tuple[CacheName, ...], BeforeValidator(coerce_to_list)] = ()
    """The caches in which files may be deleted. Other caches are only measured."""
    older_than: Duration = 30 * DAY
    """The minimum time since a file was last read or written for it to count as unused."""
    report_over: Size = 2_000_000_000
    """The unused or freed size at which a notification is sent."""
    paths: dict[CacheName, Path] = {}
    """The directory of each cache that is relocated by its tool's configuration file."""
    cron: Cron = "40 12 * * 1"
    """The schedule, as a cron expression."""
    channel: str | None = None
    """The channel for notifications. Default: the default channel."""

    @field_validator("older_than")
    @classmethod
    def _validate_older_than(cls, age: timedelta) -> timedelta:
        if age < DAY:
            raise ValueError('must be at least a day; include a unit, like "30d"')
        return age


class CacheReport(Model):
    name: str
    path: Masked
    size: int = 0
    unused: int = 0
    """The remaining bytes in files older than `older_than`."""
    freed: int = 0
    skip_reason: Masked = ""
    """Why the unused files were not deleted."""
    error: Masked = ""
    """An error that the user must fix. `CleanupState` compares its text, so rewording it notifies again."""

    def format_summary(self, age: timedelta) -> str:
        parts = [f"freed {format_size(self.freed)}"] if self.freed else []
        if self.size or not self.error:
            parts.append(f"size {format_size(self.size)}")
        if self.unused:
            parts.append(f"{format_size(self.unused)} unused for {format_duration(age)}")
        return "; ".join(filter(None, (", ".join(parts), self.skip_reason, self.error)))


@dataclass(frozen=True)
class CleanupResult(RunResult):
    reports: Sequence[CacheReport]


class CleanupState(Model):
    """The unused bytes and the errors of which the user has been notified."""

    unused: int = 0
    errors: frozenset[str] = frozenset()

    def apply_reports(self, reports: Sequence[CacheReport], settings: CleanupSettings) -> tuple[bool, Self]:
        """Return whether to notify, and the next state. Growth by `report_over` notifies again."""
        unused = sum(report.unused for report in reports)
        errors = frozenset(
            f"{report.path}: {report.error}"
            for report in reports
            if report.error and report.name in settings.delete
        )
        change = max(unused - self.unused, sum(report.freed for report in reports))
        should_notify = change >= max(settings.report_over, 1) or not errors <= self.errors
        notified_bytes = unused if should_notify else min(unused, self.unused)
        return should_notify, type(self)(unused=notified_bytes, errors=errors)

"""The base class of collectors."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime, tzinfo
from math import inf

from prefect.blocks.core import Block
from pydantic import ConfigDict, Field

from ...models.briefing.items import BriefingItem, CollectorOutput
from ...models.common.home import Home
from ...models.common.text import format_count, format_user_error
from ...models.common.times import DAY, MINUTE, SECOND, Duration, format_duration, to_aware_datetime
from ...utils.threads import run_with_timeout
from .errors import CollectorError, CollectorTimeoutError

MAX_WARNINGS = 10
_GRACE_PERIOD = SECOND / 4
"""Gives a collector that honors its deadline time to clean up and raise its own error."""


def has_decoding_errors(text: str) -> bool:
    """Return whether `text` has a replacement character, or a NUL as in UTF-16 that was read as UTF-8."""
    return "\ufffd" in text or "\0" in text


@dataclass(frozen=True)
class CollectorContext:
    name: str
    """The collector's name in the configuration."""
    day: date
    zone: tzinfo
    home: Home
    deadline: float = inf
    """A `time.monotonic` value, which `Collector.collect_items` sets from `timeout`."""

    def get_midnight(self, days_ahead: int = 0) -> datetime:
        """Return the start of the day `days_ahead` days from `day`."""
        return to_aware_datetime(self.day + days_ahead * DAY, self.zone)

    def seconds_left(self) -> float:
        """Raise `CollectorTimeoutError` if the deadline has passed. Call it before each slow step."""
        if (remaining_s := self.deadline - time.monotonic()) <= 0:
            raise CollectorTimeoutError("the timeout expired")
        return min(remaining_s, DAY.total_seconds())


class Collector(Block, ABC):
    """A read-only source of briefing items."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    timeout: Duration = MINUTE
    """The timeout of one attempt."""
    retries: int = Field(default=2, ge=0, le=10)
    """The number of retries after a transient error."""
    max_items: int = Field(default=5000, ge=1, le=50_000)
    """The maximum number of items. Exceeding it adds a warning."""
    private: bool = False
    """Whether to keep the items out of shared channels. Mail and calendars are private."""

    def run_preflight(self, context: CollectorContext) -> None:
        """Raise `CollectorError` if a program, file or credential is missing. Uses no network."""

    @abstractmethod
    def read_items(self, context: CollectorContext) -> Iterable[BriefingItem | str]:
        """Yield items, most important first, and a warning string for anything that is omitted."""

    def collect_items(self, context: CollectorContext) -> CollectorOutput:
        """Make one attempt within `timeout`. Every failure is raised as a `CollectorError`."""
        context = replace(context, deadline=time.monotonic() + self.timeout.total_seconds())
        try:
            return run_with_timeout(self.timeout + _GRACE_PERIOD, lambda: self._build_output(context))
        except TimeoutError, CollectorTimeoutError:
            raise CollectorTimeoutError(f"exceeded its timeout of {format_duration(self.timeout)}") from None

    def _build_output(self, context: CollectorContext) -> CollectorOutput:
        items: dict[str, BriefingItem] = {}
        warnings: list[str] = []
        try:
            self.run_preflight(context)
            for result in self.read_items(context):
                context.seconds_left()
                if isinstance(result, str):
                    warnings.append(result)
                elif len(items) < self.max_items or result.id in items:
                    items.setdefault(result.id, result)  # pages overlap if the source changes mid-read
                else:
                    warnings.insert(0, f"Further items were omitted: max_items is {self.max_items:,}.")
                    break
        except CollectorError:
            raise
        except (Exception, SystemExit) as error:
            context.seconds_left()
            # Drop the cause, whose text is not masked.
            raise CollectorError(format_user_error(error)) from None
        if len(warnings) > MAX_WARNINGS:
            warnings[MAX_WARNINGS:] = [f"And {format_count(len(warnings) - MAX_WARNINGS, 'more warning')}."]
        return CollectorOutput(items=tuple(items.values()), warnings=tuple(warnings))

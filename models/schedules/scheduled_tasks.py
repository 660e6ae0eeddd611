"""Scheduled tasks (user prompts that run on a schedule), and the `[digests]` table."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime, time
from hashlib import sha256
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, StringConstraints

from ..checks.readings import Reading
from ..common.base import ConfigSection, Model
from ..common.times import parse_time_of_day
from .schedule import ScheduleSettings


class ScheduledTask(ScheduleSettings):
    prompt: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    """A template with check fields in braces, as in `{plex_status}` or `{disk.gb_free:.1f}`."""
    channel: str | None = None
    """Default: the default channel."""
    address: str = ""
    """A conversation within that channel's service. Default: the channel's own."""
    only_if_changed: bool = False
    """Skip a scheduled run whose inputs are unchanged since the last LLM response."""


def _parse_optional_time(value: object) -> time | None:
    if value is True:
        raise ValueError('expected a time of day such as "08:00", or false to disable')
    return None if value is False or value is None else parse_time_of_day(value)


class DigestSettings(ConfigSection):
    morning: Annotated[time | None, BeforeValidator(_parse_optional_time)] = time(8)
    """A time of day, or `false` for no morning briefing."""
    evening: Annotated[time | None, BeforeValidator(_parse_optional_time)] = time(18)
    """A time of day, or `false` for no evening summary."""
    channel: str | None = None
    """Default: the default channel."""


class TaskRunState(Model):
    """The input hashes of a task's last LLM response and of its last fallback notification."""

    answer_hash: str = ""
    answered_at: datetime | None = None
    fallback_hash: str = ""
    fallback_date: date | None = None

    def can_send_fallback(self, task: ScheduledTask, input_hash: str, today: date) -> bool:
        """Allow one fallback a day, or a frequent task would flood the channel during an LLM outage."""
        return today != self.fallback_date and not (task.only_if_changed and input_hash == self.fallback_hash)

    def with_answer(self, input_hash: str, now: datetime) -> Self:
        return self.model_copy(update={"answer_hash": input_hash, "answered_at": now, "fallback_hash": ""})

    def with_fallback(self, input_hash: str, today: date) -> Self:
        return self.model_copy(update={"fallback_hash": input_hash, "fallback_date": today})


class _AttributeDict(dict[str, Any]):
    """Lets a template write `{disk.gb_free}` as well as `{disk[gb_free]}`."""

    def __getattribute__(self, name: str) -> Any:
        # Not `__getattr__`, or a field called `items` would be hidden by the method.
        if name not in self:
            raise AttributeError(name)
        return _wrap_attributes(self[name])


def _wrap_attributes(value: Any) -> Any:
    if isinstance(value, list):
        return [_wrap_attributes(item) for item in cast(list[Any], value)]
    return _AttributeDict(cast(dict[str, Any], value)) if isinstance(value, dict) else value


def build_template_data(readings: Mapping[str, Reading]) -> dict[str, Any]:
    """Return each check's fields under its name, and also unqualified if no other check has that field."""
    checks = {
        name: reading.data | {"status": reading.status.value, "message": reading.message}
        for name, reading in readings.items()
    }
    counts = Counter(field for fields in checks.values() for field in fields)
    # Later entries take precedence: a check's exact name must not be shadowed by another check's field.
    data = {key: value for fields in checks.values() for key, value in fields.items() if counts[key] == 1}
    aliases = [(re.sub(r"\W", "_", name), fields) for name, fields in checks.items()] + [*checks.items()]
    data |= {f"{name}_{field}": value for name, fields in aliases for field, value in fields.items()}
    return data | {name: _AttributeDict(fields) for name, fields in aliases}


def compute_input_hash(
    task: ScheduledTask, prompt: str, readings: Mapping[str, Reading], last_incident_id: int
) -> str:
    """Hash the rendered `prompt` and each check's status, cause and parts, ignoring values that drift."""
    statuses = sorted(
        (name, reading.status.value, reading.cause, sorted(reading.parts))
        for name, reading in readings.items()
    )
    return sha256(repr((task.channel, task.address, prompt, statuses, last_incident_id)).encode()).hexdigest()

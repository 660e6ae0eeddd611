"""The `[heartbeat]` table, and its alternative, `heartbeat.json`."""

import json
from datetime import timedelta
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, field_validator

from ..common.base import ConfigSection, coerce_to_list
from ..common.config_errors import ConfigError, validate_table
from ..common.times import DAY, HOUR, MINUTE, SECOND, DailyWindow, Duration

JSON_FILE = "heartbeat.json"
MAX_JSON_FILE_BYTES = 1_000_000


class HeartbeatSettings(ConfigSection):
    enabled: bool = True
    """Changing this pauses or resumes the deployment."""
    every: Duration = 30 * MINUTE
    """The interval between runs."""
    active_hours: DailyWindow | None = None
    """Default: all day."""
    gate: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Names of checks and tools. While their results are unchanged, a scheduled run skips the LLM call."""
    auto_gate: bool = False
    """Skip the LLM call while the last run's tool results, the checks and the prompt are unchanged."""
    gate_max_age: Duration | None = None
    """After this long without an LLM response, the gate opens. Default: 1d, or 6h with `auto_gate`."""
    channel: str | None = None
    """Default: the user's last conversation with Pulse, else the default channel."""

    @property
    def max_age(self) -> timedelta:
        # Nobody selected what `auto_gate` compares, so it is more likely to omit an input.
        return self.gate_max_age or (6 * HOUR if self.auto_gate else DAY)

    @field_validator("every")
    @classmethod
    def _validate_interval(cls, every: timedelta) -> timedelta:
        if every < SECOND:
            raise ValueError("must be at least 1 second")
        return every


class _CamelCaseSettings(HeartbeatSettings):
    active_hours: DailyWindow | None = Field(None, alias="activeHours")


def parse_heartbeat_json(content: bytes) -> HeartbeatSettings:
    if len(content) > MAX_JSON_FILE_BYTES:
        raise ConfigError(f"the file is larger than {MAX_JSON_FILE_BYTES // 1_000_000} MB", file=JSON_FILE)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"invalid JSON: {error}", file=JSON_FILE) from error
    if not isinstance(document, dict):
        raise ConfigError('expected an object such as {"enabled": true, "every": "30m"}', file=JSON_FILE)
    try:
        return HeartbeatSettings(**dict(validate_table(_CamelCaseSettings, cast(dict[str, Any], document))))
    except ConfigError as error:
        raise ConfigError(*error.problems, file=JSON_FILE) from None

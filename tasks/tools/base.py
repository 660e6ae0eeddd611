"""The base class of user-defined tools."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Annotated

from pydantic import StringConstraints, field_validator

from ...models.common.base import ConfigSection
from ...models.common.home import Home
from ...models.common.times import MINUTE, SECOND, Duration
lazy from .tool import Tool

MAX_DESCRIPTION_LENGTH = 2000
MAX_OUTPUT_BYTES = 1_000_000
"""The limit on the output that is read, and that a gate compares. The LLM receives less."""


class ToolSource(ConfigSection):
    """A table that defines tools."""

    timeout: Duration = 10 * SECOND
    """The timeout of one call."""

    @field_validator("timeout")
    @classmethod
    def _validate_timeout(cls, timeout: timedelta) -> timedelta:
        if timeout > MINUTE:
            raise ValueError("must be at most 1 minute, since a diagnosis may be waiting for the tool")
        return timeout

    @property
    def hard_timeout(self) -> timedelta:
        """Slightly longer than `timeout`, so that the tool can report its own, more specific error."""
        return self.timeout + min(2 * SECOND, self.timeout)


class UserTool(ToolSource, ABC):
    """A `[tools.NAME]` table."""

    description: Annotated[
        str, StringConstraints(strip_whitespace=True, max_length=MAX_DESCRIPTION_LENGTH)
    ] = ""
    """Describes the tool's output to the LLM. Default: a function's docstring, or the tool's name."""

    @abstractmethod
    def to_tool(self, name: str, home: Home) -> Tool:
        """Return the `Tool` that the LLM can call. Raise `PulseError` if it fails to load."""

    def get_description(self, name: str, default: str = "") -> str:
        return self.description or default or f"The user's own tool: {name.replace('_', ' ')}."

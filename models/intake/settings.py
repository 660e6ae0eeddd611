"""The `[intake]` table."""

from typing import Annotated

from pydantic import Field

from ..common.base import ConfigSection
from ..common.times import DAY, Duration

EXTERNAL_TYPE = "outside"
"""The `CheckState.type` of an external alert, which has no configured check."""


class IntakeSettings(ConfigSection):
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The loopback port that receives webhooks from other tools. Default: disabled."""
    forget_after: Duration = 7 * DAY
    """Close an incident after this long if its sender neither repeats nor resolves the alert."""

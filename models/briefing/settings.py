"""The `[briefing]` table."""

from ..common.base import ConfigSection
from ..common.times import Duration, TimeOfDay

SECRETARY = "secretary"
"""The briefings' directory in the vault, next to the collectors' directories."""


class BriefingSettings(ConfigSection):
    channel: str | None = None
    """Required with a private collector. Default: the digests' channel."""
    at: TimeOfDay | None = None
    """Default: the time of `digests.morning`."""
    breaker_cooldown: Duration | None = None
    """The delay after which an open circuit breaker allows one more run. Default: only after a reset."""
    private_in_ui: bool = False
    """Whether the Prefect artifact can include private items."""

"""The `[audit]` table."""

from ..common.base import ConfigSection
from ..schedules.schedule import Cron


class AuditSettings(ConfigSection):
    cron: Cron = "0 9 * * 1"
    """The schedule, as a cron expression."""
    channel: str | None = None
    """Default: the briefing's channel, else the default channel."""

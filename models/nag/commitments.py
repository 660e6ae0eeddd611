"""A commitment: a to-do item with a due date and reminders."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo

from ..common.base import ConfigSection, Model
from ..common.masking import Masked
from ..common.text import format_count
from ..common.times import DAY, MINUTE, format_duration

MAX_COMMITMENT_LENGTH = 500


class NagSettings(ConfigSection):
    channel: str | None = None
    """Default: the briefing's channel, else the default channel."""


class DueDate(Model):
    due_at: datetime
    all_day: bool = False
    """Whether no time of day was specified. `due_at` is then the last second of the day."""

    @classmethod
    def from_day(cls, day: date, zone: tzinfo) -> DueDate:
        return cls(due_at=datetime.combine(day, time(23, 59, 59), zone).astimezone(UTC), all_day=True)

    def format_date(self, zone: tzinfo) -> str:
        """Return the date in an unambiguous format, such as `Friday 8 January 2027, 15:00`."""
        local = self.due_at.astimezone(zone)
        return f"{local:%A} {local.day} {local:%B %Y}" + ("" if self.all_day else f", {local:%H:%M}")

    def format_status(self, now: datetime, zone: tzinfo) -> str:
        """Return the status relative to `now`, such as `due tomorrow` or `3 days overdue`."""
        local = self.due_at.astimezone(zone)
        days, overdue = (local.date() - now.astimezone(zone).date()).days, now - self.due_at
        if overdue > timedelta():
            if self.all_day or overdue >= DAY:
                return f"{format_count(max(-days, 1), 'day')} overdue"
            rounded = overdue // MINUTE * MINUTE
            return f"{format_duration(rounded)} overdue" if rounded else "due now"
        day = {0: "today", 1: "tomorrow"}.get(days)
        return f"due {day}{'' if self.all_day else f' at {local:%H:%M}'}" if day else f"due in {days} days"


class Commitment(DueDate):
    text: Masked
    created_at: datetime
    channel: str = ""
    """With `address`, the conversation in which it was created. Empty for the command line."""
    address: str = ""

    id: int = 0
    reminded_at: datetime | None = None
    reminders: int = 0
    snoozed_until: datetime | None = None
    done_at: datetime | None = None

    @property
    def token(self) -> str:
        """The identifier in button actions. `id` alone would be reused in a new database."""
        return f"{self.id}.{int(self.created_at.timestamp())}"

"""The message of `pulse notify`, and its limits on size and rate."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from ..checks.readings import Status
from ..common.base import PulseError
from ..common.config_errors import format_unknown_name
from ..common.masking import mask_secrets
from ..common.text import remove_control_characters, truncate_text
from ..common.times import HOUR, MINUTE, format_duration
from .notification import Message, MessageSection

MAX_TEXT_LENGTH, MAX_TITLE_LENGTH, MAX_KEY_LENGTH = 4000, 150, 200
RATE_LIMITS = {MINUTE: 20, HOUR: 200}
"""The maximum number of messages in each period, from all senders."""
MAX_PENDING = 100
"""Limits the backlog that an alert waits behind when its channel recovers."""
SEVERITIES = ("ok", "warn", "error", "critical")

_ANSI_ESCAPE_OR_BOM = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\ufeff")


class RateLimitError(PulseError):
    def __init__(self, message: str, retry_after: timedelta) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class PlainMessage(NamedTuple):
    """The fields of a request. An empty value selects the default."""

    text: str = ""
    title: str = ""
    severity: str = ""
    channel: str = ""
    key: str = ""
    """An idempotency key."""

    @classmethod
    def parse_fields(cls, fields: Mapping[str, str]) -> Self:
        """Normalize and validate `fields`. Raise `PulseError` if one is unknown or invalid."""
        limits = {"text": MAX_TEXT_LENGTH, "title": MAX_TITLE_LENGTH}
        values = {name: _normalize_text(value) for name, value in fields.items()}
        for name, value in values.items():
            if name not in cls._fields:
                raise PulseError(format_unknown_name("field", truncate_text(name, 50), cls._fields))
            if len(value) > (limit := limits.get(name, MAX_KEY_LENGTH)):
                raise PulseError(f"the {name} is longer than the limit of {limit:,} characters")
        request = cls(**values | {"severity": values.get("severity", "").lower()})
        if not request.text:
            raise PulseError("the text of a notification must not be empty")
        if request.severity not in ("", *SEVERITIES):
            raise PulseError(format_unknown_name("severity", request.severity, SEVERITIES))
        return request

    def to_message(self) -> Message:
        """Without `title`, a short first line is the title."""
        title, text = self.title, mask_secrets(self.text)  # before the split, since a key spans lines
        if not title:
            first_line, _, other_lines = text.partition("\n")
            is_short = len(first_line) <= MAX_TITLE_LENGTH
            title, text = (first_line, other_lines.strip("\n")) if is_short else ("Notification", text)
        sections = (MessageSection(text=text),) if text else ()
        return Message(
            title=title, severity=Status(self.severity) if self.severity else None, sections=sections
        )


def enforce_rate_limits(queue_times: Sequence[datetime], now: datetime) -> None:
    """Raise `RateLimitError` if another message at `now` would exceed `RATE_LIMITS`."""
    for period, limit in sorted(RATE_LIMITS.items(), reverse=True):
        recent_times = sorted(time for time in queue_times if now - period < time <= now)
        if len(recent_times) >= limit:
            delay = recent_times[-limit] + period - now
            rate = f"{limit} messages in {format_duration(period)}"
            raise RateLimitError(f"the limit of {rate} is reached; retry in {format_duration(delay)}", delay)


def _normalize_text(text: str) -> str:
    """Remove control characters and ANSI colors, and replace undecodable bytes of a command's arguments."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\r", "\n")
    return remove_control_characters(_ANSI_ESCAPE_OR_BOM.sub("", text)).strip()

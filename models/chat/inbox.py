"""Inbound chat messages, and where they came from."""

from datetime import datetime

from ..common.base import Model
from ..common.masking import Masked
from .chat_event import ChatEvent
from .commands import ChatCommand

REPLY_KEY_PREFIX = "reply/"
"""This prefix plus an inbox message's key is the key of its reply."""
RESULT_KEY_SUFFIX = "/result"
"""Follows that key in the second reply to `run`, which reports the outcome."""


class Destination(Model):
    """A conversation that can receive notifications."""

    channel: str
    address: str = ""
    """A conversation on the channel's service. Empty for the channel's default conversation."""


class LastConversation(Model):
    """A user's latest message in a direct or configured conversation, where private content may be sent."""

    destination: Destination
    user: str
    written_at: datetime


class UnauthorizedUser(Model):
    """All that is stored about a sender who is not in `allowed_users`."""

    user: str
    name: Masked
    written_at: datetime


class InboxMessage(Model):
    """A message or button press that an allowed user addressed to Pulse."""

    key: str
    """Deduplication key: a second message with this key is a redelivery."""
    channel: str
    address: str
    event: ChatEvent
    received_at: datetime
    command: ChatCommand | None = None
    """None for a question."""
    thread_key: str = ""
    """Equal for all messages in one thread."""
    notification_id: int | None = None
    """The alert or briefing that started the thread."""
    reply_thread: str = ""

    id: int = 0
    attempts: int = 0
    answer: Masked = ""

    @property
    def author(self) -> str:
        return self.event.user_name or self.event.user

    @property
    def destination(self) -> Destination:
        return Destination(channel=self.channel, address=self.address)

    @property
    def reply_key(self) -> str:
        return REPLY_KEY_PREFIX + self.key

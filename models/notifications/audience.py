"""The readers of an answer, and the stored messages that they may see."""

from ..chat.inbox import Destination
from ..common.base import Model
from ..deployment_names import BRIEFING
from .notification import Notification, Purpose


class Audience(Model):
    """Where a parameter allows None instead, that is the home's owner, who may see everything."""

    conversation: Destination | None = None
    """The conversation that receives the answer. Its readers have seen all that was sent there."""
    channels: frozenset[str] = frozenset()
    """The other channels whose default conversation they may see, except for the briefing."""
    includes_private: bool = False
    """Whether they may see the items and errors of private collectors."""

    def can_read_conversation(self, destination: Destination) -> bool:
        is_readable_default = not destination.address and destination.channel in self.channels
        return destination == self.conversation or is_readable_default

    def can_read_notification(self, notification: Notification) -> bool:
        destination = Destination(channel=notification.channel, address=notification.address)
        if notification.purpose is Purpose.BRIEFING and BRIEFING in notification.checks:
            return destination == self.conversation
        return self.can_read_conversation(destination)

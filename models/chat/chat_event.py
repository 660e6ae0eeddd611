"""A chat message or button press, in a service-independent form."""

from datetime import datetime

from ..common.base import Model
from ..common.masking import Masked


class ChatEvent(Model):
    """A user's event, not yet authorized. Never a bot's message, an edit or a deletion."""

    key: str
    """Deduplication key, which is the same for each redelivery."""
    conversation: str
    """Usable as `Notification.address`."""
    is_direct: bool = False
    post_id: str = ""
    """Empty for a button press."""
    thread: str = ""
    """The thread's root on Slack, the post replied to on Telegram, or the post that carried the button."""
    user: str
    """The service's user id. Unlike a name, the user cannot choose it."""
    user_name: Masked = ""
    text: Masked = ""
    """The text as typed, without the bot's mention. A slash command keeps its slash."""
    mentions_bot: bool = False
    """Whether it mentions the bot, or is a slash command."""
    is_forwarded: bool = False
    """Whether it was forwarded or sent through another bot, and so was not written by the user."""
    action: str = ""
    """The action of the pressed button."""
    sent_at: datetime

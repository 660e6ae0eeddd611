"""Determines who can read the reply to a chat message."""

from contextlib import suppress

from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.notifications.audience import Audience
from ..runtime.context import Runtime


def get_audience(runtime: Runtime, message: InboxMessage) -> Audience:
    """Return the audience of the reply. It may load saved Blocks, so call it outside a transaction.

    Only in a direct message is the reader known, and may see the channels that list them as an allowed user.
    """
    resolved, channels = runtime.resolved, set[str]()
    for name in resolved.config.routes if message.event.is_direct else ():
        with suppress(PulseError):
            if message.event.user in resolved.get_channel(name).allowed_users:
                channels.add(name)
    return Audience(
        conversation=message.destination,
        channels=frozenset(channels),
        includes_private=message.channel == resolved.config.briefing.channel and not message.address,
    )

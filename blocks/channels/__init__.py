"""Maps a channel `type` to its Block class, which is imported on demand."""

from pkgutil import resolve_name

from .base import Channel

CHANNEL_TYPES = {
    "slack": "slack.channel:SlackChannel",
    "telegram": "telegram.channel:TelegramChannel",
    "apprise": "apprise:AppriseChannel",
    "peer": "peer:PeerChannel",
    "terminal": "terminal:TerminalChannel",
}


def load_channel_class(name: str) -> type[Channel]:
    return resolve_name(f"{__package__}.{CHANNEL_TYPES[name]}")

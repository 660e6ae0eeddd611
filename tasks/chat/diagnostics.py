"""The chat section of `pulse doctor`."""

from ...models.common.text import format_count
from ...models.common.times import format_duration, get_utc_now
from ...store import Db
from . import unauthorized_users
from .listener import get_last_error
lazy from ...blocks.channels.base import Channel

_ALLOWED_USERS_HINTS = {
    "slack-channel": 'open your Slack profile, choose ⋮ and "Copy member ID", and put it under {table} as '
    'allowed_users = ["U0123456"]',
    "telegram-channel": "put allowed_users = [0] under {table}, message your bot while Pulse runs, and "
    "replace the 0 with the id that `pulse events --type chat` then shows",
}


def describe_chat_status(db: Db, name: str, channel: Channel) -> str:
    """Describe the chat status of the channel `name`. Return "" if its type does not support chat."""
    if not (hint := _ALLOWED_USERS_HINTS.get(channel.get_block_type_slug())):
        return ""
    if not channel.allowed_users:
        hint = hint.format(table=f"[channels.{name}]")
        return f"Chat is disabled: `allowed_users` is empty. To enable it, {hint}."
    if not channel.get_connection_key():
        return "Chat is disabled: a token is missing. Slack requires SLACK_APP_TOKEN and the bot token."
    now = get_utc_now()
    lines = [f"Chat is enabled for {format_count(len(channel.allowed_users), 'user')}."]
    if last_error := get_last_error(db, name):
        lines.append(f"The last connection attempt failed: {last_error.rstrip('.')}.")
    rejected_users = ", ".join(
        f"{sender.user} ({sender.name and f'display name {sender.name!r}, '}"
        f"{format_duration(now - sender.written_at)} ago)"
        for sender in unauthorized_users.list_recent_users(db, name, now)
        if sender.user not in channel.allowed_users
    )
    if rejected_users:
        lines.append(f"Recently rejected: {rejected_users}. If that is you, add the id to allowed_users.")
    return " ".join(lines)

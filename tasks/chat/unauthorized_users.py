"""Records recent senders who are not in `allowed_users`, so that the owner can look up their own id."""

from datetime import datetime

from ...models.chat.chat_event import ChatEvent
from ...models.chat.inbox import UnauthorizedUser
from ...models.common.text import truncate_text
from ...models.common.times import DAY, HOUR
from ...store import Db, Store, events
from ...store.inbox import UNAUTHORIZED_USERS

MAX_RECORDED_USERS = 5
RETENTION = 7 * DAY


def list_recent_users(db: Db, channel: str, now: datetime) -> list[UnauthorizedUser]:
    """Return the unauthorized senders within `RETENTION`, oldest first."""
    return [user for user in UNAUTHORIZED_USERS.get(db, channel) or () if now - user.written_at < RETENTION]


def record_attempt(store: Store, channel: str, event: ChatEvent, now: datetime) -> None:
    """Record the sender of `event`, but not its text. Log at most one `chat.refused` event per hour."""
    with store.read_transaction() as db:
        known_users = list_recent_users(db, channel, now)
    recent_ids = {entry.user for entry in known_users if now - entry.written_at < HOUR}
    if event.user in recent_ids:
        return
    name = truncate_text("".join(filter(str.isprintable, event.user_name)), 40)
    users = [entry for entry in known_users if entry.user != event.user]
    users.append(UnauthorizedUser(user=event.user, name=name, written_at=now))
    with store.write_transaction() as db:
        UNAUTHORIZED_USERS.put(db, channel, users[-MAX_RECORDED_USERS:])
        if not recent_ids:
            text = f"A message from {event.user} on {channel} was rejected: that id is not in allowed_users."
            events.add_event(db, "chat.refused", channel, text, now, user=event.user)

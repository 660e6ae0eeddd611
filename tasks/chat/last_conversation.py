"""Tracks the conversation in which each user last messaged Pulse."""

from collections.abc import Callable
from typing import Any, cast

from ...models.chat.inbox import Destination, LastConversation
from ...models.config.settings import Config
from ...store import Db
from ...store.inbox import LAST_CONVERSATIONS


def get_last_destination(db: Db, config: Config) -> Destination | None:
    """Return the most recent conversation whose user and channel are still configured."""
    conversations = [entry for entry in LAST_CONVERSATIONS.get_all(db).values() if _is_allowed(entry, config)]
    return max(conversations, key=lambda entry: entry.written_at).destination if conversations else None


def save_conversation(db: Db, conversation: LastConversation) -> None:
    LAST_CONVERSATIONS.put(db, f"{conversation.destination.channel}/{conversation.user}", conversation)


def delete_conversations(db: Db, is_revoked: Callable[[LastConversation], bool]) -> None:
    for key, conversation in LAST_CONVERSATIONS.get_all(db).items():
        if is_revoked(conversation):
            LAST_CONVERSATIONS.delete(db, key)


def _is_allowed(conversation: LastConversation, config: Config) -> bool:
    if not (route := config.channels.get(conversation.destination.channel)):
        return False
    table = route.model_extra or {}
    raw_users: Any = table.get("allowed_users", [])
    allowed_users = cast(list[object], raw_users if isinstance(raw_users, list) else [raw_users])
    # A list in a saved Block or a variable is unreadable here; `ChatService` deletes its revoked users.
    is_unreadable = "block" in table or any(isinstance(value, dict) for value in allowed_users)
    return is_unreadable or conversation.user.upper() in {str(user).strip().upper() for user in allowed_users}

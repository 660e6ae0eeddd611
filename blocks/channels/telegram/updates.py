"""Long-polls Telegram for updates, and parses user messages and button presses from them."""

import logging
import re
import threading
from datetime import UTC, datetime
from functools import partial

lazy import httpx

from ....models.chat.chat_event import ChatEvent
from ....models.common.times import get_utc_now
from ....utils.threads import run_in_thread, run_until_stopped
from ..base import ChatEventHandler, Json
from .api import TelegramClient

log = logging.getLogger(__name__)

_POLL_PARAMETERS: Json = {"timeout": 50, "allowed_updates": ["message", "callback_query"]}
_EMPTY_POLL_DELAY_S = 1
"""Prevents a busy loop if a proxy returns empty responses immediately."""
_COMMAND = re.compile(r"(/\w+)(?:@(\w+))?(?!\S)")
_FORWARDED_KEYS = ("forward_origin", "forward_date", "via_bot")


def format_conversation(chat: object, topic: int | None) -> str:
    return f"{chat}:{topic}" if topic else str(chat)


def parse_conversation(conversation: str) -> tuple[str, int | None]:
    """Return the chat id and the topic id."""
    chat, _, topic = conversation.partition(":")
    return chat, int(topic) if topic else None


def poll_updates(bot: TelegramClient, receive: ChatEventHandler, stop: threading.Event) -> None:
    with httpx.Client() as client:
        call = partial(bot.call_api, client=client)
        bot_user: Json | None = run_until_stopped(stop, partial(call, "getMe", {}))
        # Send each offset only once: after a week without updates, Telegram picks a new random update_id.
        offset: Json = {}
        while bot_user and not stop.is_set():
            get_updates = partial(call, "getUpdates", _POLL_PARAMETERS | offset)
            updates: list[Json] = run_until_stopped(stop, get_updates) or []
            for update in updates:
                if (query := update.get("callback_query")) and "id" in query:  # stop the button's spinner
                    run_in_thread(partial(call, "answerCallbackQuery", {"callback_query_id": query["id"]}))
                if event := parse_update(update, bot_user):
                    receive(event)
            offset = {"offset": updates[-1]["update_id"] + 1} if updates else {}
            stop.wait(0 if updates else _EMPTY_POLL_DELAY_S)


def parse_update(update: Json, bot_user: Json) -> ChatEvent | None:
    """Return the user's event in `update`, if any. Skip a malformed one, which would block later updates."""
    try:
        if "message" in update:
            return _parse_message(update["message"], bot_user)
        return _parse_button_press(update["callback_query"], bot_user) if "callback_query" in update else None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        log.warning("Skipped a malformed Telegram update (%s)", type(error).__name__)
        return None


def _parse_message(message: Json, bot_user: Json) -> ChatEvent | None:
    # With `sender_chat`, the author is a group or a channel, and `from` is a placeholder.
    if "text" not in message or "sender_chat" in message or message["from"]["is_bot"]:
        return None
    bot_name = bot_user["username"]
    text, mention_count = re.subn(rf"(?i)(?<!\w)@{re.escape(bot_name)}\b[:,]? ?", "", message["text"])
    if command := _COMMAND.match(text := text.strip()):
        if command[2] and command[2].lower() != bot_name.lower():
            return None
        text = command[1] + text[command.end() :]
    parent: Json = message.get("reply_to_message", {})
    # In a topic, Telegram reports a top-level message as a reply to the topic's creation message.
    is_reply = parent and "forum_topic_created" not in parent
    return ChatEvent(
        key=f"telegram/{bot_user['id']}/{_format_post_id(message)}",
        conversation=_get_conversation(message),
        is_direct=message["chat"]["type"] == "private",
        post_id=_format_post_id(message),
        thread=_format_post_id(parent) if is_reply else "",
        user=str(message["from"]["id"]),
        user_name=_format_user_name(message["from"]),
        text=text,
        mentions_bot=bool(mention_count or command),
        is_forwarded=any(key in message for key in _FORWARDED_KEYS),
        sent_at=datetime.fromtimestamp(message["date"], UTC),
    )


def _parse_button_press(callback_query: Json, bot_user: Json) -> ChatEvent:
    message = callback_query["message"]
    return ChatEvent(
        key=f"telegram/{bot_user['id']}/press/{callback_query['id']}",
        conversation=_get_conversation(message),
        is_direct=message["chat"]["type"] == "private",
        thread=_format_post_id(message),
        user=str(callback_query["from"]["id"]),
        user_name=_format_user_name(callback_query["from"]),
        action=callback_query["data"],
        sent_at=get_utc_now(),  # a callback query has no timestamp
    )


def _get_conversation(message: Json) -> str:
    topic = message["message_thread_id"] if message.get("is_topic_message") else None
    return format_conversation(message["chat"]["id"], topic)


def _format_post_id(message: Json) -> str:
    return f"{message['chat']['id']}/{message['message_id']}"


def _format_user_name(user: Json) -> str:
    return f"{user['first_name']} {user.get('last_name', '')}".strip()

"""Parses user messages and button presses from Socket Mode envelopes."""

import html
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime

from ....models.chat.chat_event import ChatEvent
from ..base import Json

log = logging.getLogger(__name__)

_USER_MESSAGE_SUBTYPES = (None, "thread_broadcast")
"""`thread_broadcast` is a thread reply with "Also send to the channel" selected."""
_IGNORED_EVENT_KEYS = ("bot_id", "bot_profile", "edited", "hidden")
_SLACKBOT_ID = "USLACKBOT"
_LINK_MARKUP = re.compile(r"<([^<>|]*)(?:\|([^<>]*))?>")


def parse_envelope(envelope: Json, bot_id: str, get_user_name: Callable[[str], str]) -> ChatEvent | None:
    """Return the user's event in `envelope`, if any. Skip a malformed one, since a retry would fail too."""
    try:
        match envelope:
            case {"type": "events_api", "payload": {"event": {"type": "message" | "app_mention"} as event}}:
                return _parse_message(event, bot_id, get_user_name)
            case {"type": "interactive", "payload": {"type": "block_actions"} as payload}:
                return _parse_button_press(payload, bot_id, get_user_name)
            case _:
                return None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        log.warning("Skipped a malformed Slack event (%s)", type(error).__name__)
        return None


def _parse_message(event: Json, bot_id: str, get_user_name: Callable[[str], str]) -> ChatEvent | None:
    is_ignored = any(event.get(key) for key in _IGNORED_EVENT_KEYS)
    if is_ignored or event.get("subtype") not in _USER_MESSAGE_SUBTYPES:
        return None
    if (user := event["user"]) in (bot_id, _SLACKBOT_ID):
        return None
    conversation, root_ts = event["channel"], event.get("thread_ts")
    text, mention_count = re.subn(rf"<@{re.escape(bot_id)}(?:\|[^<>]*)?>[:,]? ?", "", event.get("text", ""))
    post_id = f"{conversation}/{event['ts']}"
    return ChatEvent(
        key=f"slack/{bot_id}/{post_id}",  # not the event id: a mention arrives as two events
        conversation=conversation,
        is_direct=conversation.startswith("D"),
        post_id=post_id,
        thread=f"{conversation}/{root_ts}" if root_ts and root_ts != event["ts"] else "",
        user=user,
        user_name=get_user_name(user),
        text=html.unescape(_LINK_MARKUP.sub(_unwrap_link, text)).strip(),
        mentions_bot=bool(mention_count),
        is_forwarded=any("is_share" in attachment for attachment in event.get("attachments", ())),
        sent_at=datetime.fromtimestamp(float(event["ts"]), UTC),
    )


def _parse_button_press(payload: Json, bot_id: str, get_user_name: Callable[[str], str]) -> ChatEvent:
    container, button, user = payload["container"], payload["actions"][0], payload["user"]["id"]
    conversation = container["channel_id"]
    post_id = f"{conversation}/{container['message_ts']}"
    return ChatEvent(
        key=f"slack/{bot_id}/{post_id}/{user}/{button['action_ts']}",
        conversation=conversation,
        is_direct=conversation.startswith("D"),
        thread=post_id,
        user=user,
        user_name=get_user_name(user),
        action=button["value"],
        sent_at=datetime.fromtimestamp(float(button["action_ts"]), UTC),
    )


def _unwrap_link(match: re.Match[str]) -> str:
    """Remove the markup that Slack adds to mentions and to link-like text, such as a check `example.org`."""
    target, label = match[1], match[2]
    if target.startswith(("@", "#")):
        return target[0] + (label or target[1:])
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    if not label:
        return target
    return label if target.endswith(label) else f"{label} ({target})"

"""The Slack channel Block."""

import html
import re
import threading
from contextlib import suppress
from datetime import timedelta
from itertools import starmap
from typing import Annotated, ClassVar

from pydantic import PrivateAttr, SecretStr, StringConstraints

from ....models.common.text import truncate_text
from ....models.common.times import SECOND
from ....models.notifications.message_splitter import MessageLimits, count_utf16_units, split_into_parts
from ....models.notifications.notification import Button, Message
from ....utils.threads import run_until_stopped, run_with_timeout
from .. import base
from ..base import MAX_BUTTONS, BaseUrl, Channel, ChatEventHandler, DeliveryError, Json, resolve_token
from .api import SlackResponseError, call_api
from .events import parse_envelope
lazy from .socket_mode import receive_envelopes

_MEMBER_ID_HINT = 'use "Copy member ID" in the Slack profile, which gives an id such as U0123456'
_MEMBER_IDS = base.build_user_ids_validator(r"[UW][A-Z0-9]+|[uw][a-z]*\d[a-z0-9]*|\d+", _MEMBER_ID_HINT)
_THREAD_ERROR_CODES = {
    "thread_not_found",
    "invalid_thread_ts",
    "cannot_reply_to_message",
    "restricted_action_thread_locked",
}
_BLOCKS_ERROR_CODES = {"invalid_blocks", "invalid_blocks_format", "msg_blocks_too_long"}


class SlackChannel(Channel):
    """A Slack channel. Each incident gets one thread."""

    _block_type_name = "Slack Channel"
    _block_type_slug = "slack-channel"

    channel: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    """The channel's id, such as C0123456, or its name."""
    token: SecretStr | None = None
    """The bot's token. Default: SLACK_BOT_TOKEN."""
    app_token: SecretStr | None = None
    """The app-level token, required for chat. Default: SLACK_APP_TOKEN."""
    allowed_users: Annotated[list[str], _MEMBER_IDS] = []
    """The member ids of the users who may use chat. If empty, chat is disabled."""
    base_url: BaseUrl = "https://slack.com/api/"
    """The base URL of Slack's Web API."""

    has_threads: ClassVar[bool] = True
    has_edits: ClassVar[bool] = True
    _is_default: dict[str, bool] = PrivateAttr(default_factory=dict[str, bool])
    """Caches `is_default_conversation`."""
    _user_names: dict[str, str] = PrivateAttr(default_factory=dict[str, str])

    @property
    def min_post_interval(self) -> timedelta:
        return SECOND

    def split_message(self, message: Message) -> list[Message]:
        return split_into_parts(message, _LIMITS)

    def post_message(self, part: Message, thread: str | None = None) -> str:
        payload: Json = {"channel": self.channel, "unfurl_links": False, "unfurl_media": False}
        payload |= _build_content(part)
        if thread:
            # Only a thread's followers see its replies, so broadcast a state change to the channel.
            payload |= {"thread_ts": thread.rpartition("/")[2], "reply_broadcast": part.severity is not None}
        try:
            reply = self._call_api("chat.postMessage", payload)
        except SlackResponseError as error:
            if thread and error.code in _THREAD_ERROR_CODES:
                return self.post_message(part)
            if error.code not in _BLOCKS_ERROR_CODES:
                raise
            del payload["blocks"]
            reply = self._call_api("chat.postMessage", payload | {"text": _escape_text(part.to_plain_text())})
        # An edit requires the channel's id, and `self.channel` may be a name.
        conversation = reply.get("channel", self.channel)
        self._is_default[conversation] = True
        return f"{conversation}/{reply['ts']}"

    def edit_message(self, post_id: str, part: Message) -> bool:
        channel, _, ts = post_id.rpartition("/")
        try:
            self._call_api("chat.update", {"channel": channel, "ts": ts, **_build_content(part)})
        except DeliveryError as error:
            if not error.permanent:
                raise
            return False
        return True

    def verify_settings(self) -> str:
        reply = self._call_api("auth.test", {})
        return f"{reply.get('team', 'Slack')} as {reply.get('user', 'a bot')}"

    def copy_with_address(self, address: str) -> Channel:
        return SlackChannel(channel=address, token=self.token, base_url=self.base_url)

    def get_connection_key(self) -> str | None:
        try:
            self._get_app_token()  # required, but not hashed: an app's events are spread over all its tokens
            return f"slack/{base.hash_settings(self.base_url.rstrip('/'), self._get_token())}"
        except DeliveryError:
            return None

    def is_default_conversation(self, conversation: str) -> bool:
        if re.fullmatch(r"[CDG][A-Z0-9]{6,}", self.channel):
            return conversation == self.channel
        if not any(self._is_default.values()) and conversation not in self._is_default:
            with suppress(DeliveryError):
                details = self._query_api("conversations.info", channel=conversation)["channel"]
                name_matches = details.get("name") == self.channel.removeprefix("#").lower()
                self._is_default[conversation] = name_matches or details.get("user") == self.channel
        return self._is_default.get(conversation, False)

    def receive_events(self, receive: ChatEventHandler, stop: threading.Event) -> None:
        app_token = self._get_app_token()
        if not (bot := run_until_stopped(stop, lambda: self._call_api("auth.test", {}))):
            return

        def handle_envelope(envelope: Json) -> None:
            if event := parse_envelope(envelope, bot["user_id"], self._get_user_name):
                receive(event)

        receive_envelopes(self.base_url, app_token, handle_envelope, stop)

    def _call_api(self, method: str, payload: Json) -> Json:
        return call_api(self.base_url, self._get_token(), method, json=payload)

    def _query_api(self, method: str, **arguments: str) -> Json:
        """Call a read-only API method. These take form parameters, not JSON."""
        return call_api(self.base_url, self._get_token(), method, params=arguments)

    def _get_token(self) -> str:
        return resolve_token(self.token, "slack")

    def _get_app_token(self) -> str:
        return resolve_token(self.app_token, "slack", "app_token")

    def _get_user_name(self, user: str) -> str:
        """Return the display name of `user`, or the id itself if the lookup fails or takes over 0.5 s."""
        if user not in self._user_names:
            self._user_names[user] = ""
            with suppress(DeliveryError, TimeoutError):
                run_with_timeout(SECOND / 2, lambda: self._fetch_user_name(user))
        return self._user_names[user] or user

    def _fetch_user_name(self, user: str) -> None:
        user_info = self._query_api("users.info", user=user)["user"]
        self._user_names[user] = user_info.get("real_name") or user_info.get("name", "")


def _escape_text(text: str) -> str:
    return html.escape(text, quote=False)


# Slack allows 3,000 characters a section, 50 blocks and about 13,000 characters in all, markup included.
_LIMITS = MessageLimits(
    measure_size=lambda text: count_utf16_units(_escape_text(text)),
    max_field_size=2990,
    max_total_size=7500,
    max_fields=40,
)
_MAX_LABEL_LENGTH = 75


def _build_content(message: Message) -> Json:
    texts: list[Json] = []
    for section in message.sections:
        if heading := section.heading.strip():
            has_markup = set(heading) & set("*_~`:\n")
            texts.append(_build_plain_text(heading) if has_markup else _build_mrkdwn(heading, "*"))
        if section.text:
            texts.append(_build_plain_text(section.text))
        if quote := section.quote:
            has_fence = "```" in f"`{quote}`"
            texts.append(_build_plain_text(quote) if has_fence else _build_mrkdwn(f"\n{quote}\n", "```"))
    blocks: list[Json] = [{"type": "header", "text": _build_plain_text(message.headline)}]
    blocks += [{"type": "section", "text": text} for text in texts]
    if message.footer.strip():
        blocks.append({"type": "context", "elements": [_build_plain_text(message.footer)]})
    if message.url:
        link = {"type": "mrkdwn", "text": f"<{_escape_text(message.url)}>", "verbatim": True}
        blocks.append({"type": "context", "elements": [link]})
    if buttons := list(starmap(_build_button, enumerate(message.buttons[:MAX_BUTTONS]))):
        blocks.append({"type": "actions", "elements": buttons})
    first_text = next((section.text for section in message.sections if section.text), "")
    preview = f"{message.headline}\n{truncate_text(first_text, 150)}".strip()  # for push notifications
    return {"blocks": blocks, "text": _escape_text(preview), "mrkdwn": False, "parse": "none"}


def _build_button(index: int, button: Button) -> Json:
    label = " ".join(button.label.split())
    while _LIMITS.measure_size(label) > _MAX_LABEL_LENGTH:
        label = truncate_text(label, min(len(label) - 1, _MAX_LABEL_LENGTH))
    text = _build_plain_text(label)
    return {"type": "button", "text": text, "action_id": f"pulse-{index}", "value": button.action}


def _build_plain_text(text: str) -> Json:
    return {"type": "plain_text", "text": _escape_text(text), "emoji": False}


def _build_mrkdwn(text: str, delimiter: str) -> Json:
    """Wrap `text` in `delimiter`. mrkdwn has no escapes for its delimiters, so `text` must contain none."""
    return {"type": "mrkdwn", "text": f"{delimiter}{_escape_text(text)}{delimiter}", "verbatim": True}

"""The Telegram channel Block."""

import html
import re
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, PrivateAttr, SecretStr

from ....models.common.text import truncate_text
from ....models.common.times import SECOND
from ....models.notifications.message_splitter import MessageLimits, count_utf16_units, split_into_parts
from ....models.notifications.notification import Button, Message
from .. import base
from ..base import MAX_BUTTONS, BaseUrl, Channel, ChatEventHandler, DeliveryError, Json, escape_mentions
from .api import TelegramApiError, TelegramClient
from .updates import format_conversation, parse_conversation, poll_updates

_USER_IDS = base.build_user_ids_validator(r"\d+", "use the user's number, such as 123456789")
_GENERAL_TOPIC_ID = 1
"""The Bot API rejects this id, and omits it from updates: the General topic is addressed without one."""


def _parse_chat_id(value: object) -> str:
    text = str(value).strip()
    if not re.fullmatch(r"-?\d+|@\w+", text):
        raise ValueError("must be the chat's number, such as 123456789 or -1001234567890, or a public @name")
    return text


class TelegramChannel(Channel):
    """A Telegram chat. Later messages of an incident are replies to its first message."""

    _block_type_name = "Telegram Channel"
    _block_type_slug = "telegram-channel"

    chat_id: Annotated[str, BeforeValidator(_parse_chat_id)]
    """The numeric id of a chat, group or channel, or a public channel's @name."""
    topic_id: int | None = None
    """The id of the topic, in a group that has topics."""
    token: SecretStr | None = None
    """The bot's token. Default: TELEGRAM_BOT_TOKEN."""
    allowed_users: Annotated[list[str], _USER_IDS] = []
    """The numeric ids of the users who may use chat. If empty, chat is disabled."""
    base_url: BaseUrl = "https://api.telegram.org"
    """The base URL of the Bot API."""

    has_threads: ClassVar[bool] = True
    has_edits: ClassVar[bool] = True
    _migrated_chat_id: str | None = PrivateAttr(default=None)
    _numeric_chat_id: str | None = PrivateAttr(default=None)
    """The chat id in Telegram's latest response."""

    @property
    def min_post_interval(self) -> timedelta:
        return SECOND if self.chat_id.isdecimal() else 3 * SECOND  # a group allows 20 posts per minute

    def split_message(self, message: Message) -> list[Message]:
        return split_into_parts(message, _LIMITS)

    def post_message(self, part: Message, thread: str | None = None) -> str:
        payload = _build_content(part)
        if self._message_thread_id:
            payload["message_thread_id"] = self._message_thread_id
        sent_message = self._call_api("sendMessage", payload, reply_to=thread)
        self._numeric_chat_id = str(sent_message["chat"]["id"])
        return f"{self._numeric_chat_id}/{sent_message['message_id']}"

    def edit_message(self, post_id: str, part: Message) -> bool:
        try:
            if not (message_id := self._parse_message_id(post_id)):
                return False
            self._call_api("editMessageText", {"message_id": message_id, **_build_content(part)})
        except DeliveryError as error:
            if not error.permanent:
                raise
            return "message is not modified" in str(error)  # an earlier attempt succeeded
        return True

    def verify_settings(self) -> str:
        chat = self._call_api("getChat", {})
        name = str(chat.get("title") or chat.get("first_name") or self._current_chat_id)
        return f"{name}, whose chat_id is now {self._migrated_chat_id}" if self._migrated_chat_id else name

    def copy_with_address(self, address: str) -> Channel:
        chat, topic = parse_conversation(address)
        return TelegramChannel(chat_id=chat, topic_id=topic, token=self.token, base_url=self.base_url)

    def get_connection_key(self) -> str | None:
        try:
            bot = self._create_client()
        except DeliveryError:
            return None
        return f"telegram/{base.hash_settings(bot.base_url, bot.token)}"

    def is_default_conversation(self, conversation: str) -> bool:
        chat = self._current_chat_id
        # An @name must be resolved, and a group's id changes when it becomes a supergroup.
        if parse_conversation(conversation)[0] != chat and not chat.isdecimal():
            with suppress(DeliveryError):
                chat = self._resolve_numeric_chat_id()
        return conversation == format_conversation(chat, self._message_thread_id)

    def receive_events(self, receive: ChatEventHandler, stop: threading.Event) -> None:
        poll_updates(self._create_client(), receive, stop)

    def _resolve_numeric_chat_id(self) -> str:
        self._numeric_chat_id = self._numeric_chat_id or str(self._call_api("getChat", {})["id"])
        return self._numeric_chat_id

    @property
    def _current_chat_id(self) -> str:
        return self._migrated_chat_id or self.chat_id

    @property
    def _message_thread_id(self) -> int | None:
        return None if self.topic_id == _GENERAL_TOPIC_ID else self.topic_id

    def _parse_message_id(self, post_id: str | None) -> int | None:
        """Return the message id in `post_id`, or None if it is from another chat: ids are per chat."""
        chat, _, message_id = (post_id or "").rpartition("/")
        is_same_chat = chat == self._current_chat_id or (
            chat and self._current_chat_id.startswith("@") and chat == self._resolve_numeric_chat_id()
        )
        return int(message_id) if is_same_chat else None

    def _call_api(self, method: str, payload: Json, reply_to: str | None = None) -> Json:
        body = {"chat_id": self._current_chat_id, **payload}
        if message_id := self._parse_message_id(reply_to):
            body["reply_parameters"] = {"message_id": message_id, "allow_sending_without_reply": True}
        try:
            return self._create_client().call_api(method, body)
        except TelegramApiError as error:
            if not error.migrated_chat_id or self._migrated_chat_id:
                raise
            self._migrated_chat_id = str(error.migrated_chat_id)
            return self._call_api(method, payload, reply_to)

    def _create_client(self) -> TelegramClient:
        return TelegramClient(self.base_url.rstrip("/"), base.resolve_token(self.token, "telegram"))


def _escape_text(text: str) -> str:
    return html.escape(escape_mentions(text), quote=False)


# Telegram allows 4,096 characters and 100 entities, title, footer and link included.
_LIMITS = MessageLimits(
    measure_size=lambda text: count_utf16_units(_escape_text(text)),
    max_field_size=3200,
    max_total_size=3200,
    max_fields=90,
)
_MAX_LABEL_LENGTH, _ROW_WIDTH, _MAX_BUTTONS_PER_ROW = 64, 36, 4
_MAX_LINK_TEXT_LENGTH = 200


def _build_content(message: Message) -> Json:
    paragraphs = [_wrap_in_tag("b", message.headline)]
    for section in message.sections:
        heading, quote = _wrap_in_tag("b", section.heading), _wrap_in_tag("pre", section.quote)
        paragraphs.append("\n".join(filter(None, (heading, _escape_text(section.text), quote))))
    paragraphs.append(_wrap_in_tag("i", message.footer))
    if url := message.url:
        # The text is the URL itself, so that it can be copied if Telegram does not link its host.
        link_text = _escape_text(truncate_text(url, _MAX_LINK_TEXT_LENGTH))
        paragraphs.append(f'<a href="{html.escape(url)}">{link_text}</a>')
    text = "\n\n".join(filter(None, paragraphs))
    content: Json = {"text": text, "parse_mode": "HTML", "link_preview_options": {"is_disabled": True}}
    if message.buttons:
        content["reply_markup"] = {"inline_keyboard": _build_keyboard(message.buttons[:MAX_BUTTONS])}
    return content


def _build_keyboard(buttons: tuple[Button, ...]) -> list[list[Json]]:
    """Arrange `buttons` in rows. A row's buttons have equal widths, so each must fit its longest label."""
    rows: list[list[Json]] = []
    for button in buttons:
        label = truncate_text(" ".join(button.label.split()), _MAX_LABEL_LENGTH)
        key = {"text": label, "callback_data": button.action}
        row = [*rows[-1], key] if rows else [key]
        row_width = len(row) * max(len(cell["text"]) for cell in row)
        if rows and len(row) <= _MAX_BUTTONS_PER_ROW and row_width <= _ROW_WIDTH:
            rows[-1] = row
        else:
            rows.append([key])
    return rows


def _wrap_in_tag(tag: str, text: str) -> str:
    # Telegram detects no mentions in <pre>, so that text is left unchanged for copying.
    return text and f"<{tag}>{html.escape(text, quote=False) if tag == 'pre' else _escape_text(text)}</{tag}>"

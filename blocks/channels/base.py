"""The base class of channel Blocks, and shared helpers."""

import hashlib
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast
from urllib.parse import urlsplit

from prefect.blocks.core import Block
from pydantic import AfterValidator, BeforeValidator, ConfigDict, SecretStr

from ...models.chat.chat_event import ChatEvent
from ...models.common.home import Home
from ...models.common.masking import mask_secrets, register_secret
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.common.text import format_user_error, truncate_text
from ...models.notifications.notification import Message

TIMEOUT_S = 15
MAX_REASON_LENGTH = 500
MAX_BUTTONS = 25
"""Per post. This is Slack's limit for one actions block, and more would not fit on a phone's screen."""

Json = dict[str, Any]
ChatEventHandler = Callable[[ChatEvent], None]

_MENTION = re.compile(r"(?<!\w)@(?=[\w!&])|@(?=everyone|here)")


class DeliveryError(Exception):
    """A failed request. `permanent` means that only the user can fix it. `retry_after` is in seconds."""

    def __init__(self, reason: str, *, permanent: bool = False, retry_after: float | None = None) -> None:
        super().__init__(truncate_text(" ".join(mask_secrets(reason).split()), MAX_REASON_LENGTH))
        self.permanent = permanent
        self.retry_after = retry_after

    @staticmethod
    def from_exception(error: Exception) -> DeliveryError:
        """Convert `error`. An unexpected exception counts as transient, so that it is retried."""
        return error if isinstance(error, DeliveryError) else DeliveryError(format_user_error(error))


class Channel(Block, ABC):
    """A destination for notifications."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    has_threads: ClassVar[bool] = False
    """Whether a post can be sent as a reply to another, so that it does not look like a second alert."""
    has_edits: ClassVar[bool] = False
    """Whether `edit_message` is supported."""

    if TYPE_CHECKING:
        allowed_users: list[str] = []
    else:

        def __getattr__(self, name):
            # Only channels that support chat declare this field, so that the others reject the setting.
            return [] if name == "allowed_users" else super().__getattr__(name)

    @property
    def min_post_interval(self) -> timedelta:
        """The minimum interval between two posts."""
        return timedelta()

    def set_home(self, home: Home) -> None:
        """Set the home directory to use, which an embedding program may choose instead of `PULSE_HOME`."""
        return

    def list_destinations(self) -> list[Channel]:
        """Return one channel per destination. Each has its own queue and fails independently."""
        return [self]

    @abstractmethod
    def split_message(self, message: Message) -> list[Message]:
        """Split `message` into parts that each fit in one post."""

    @abstractmethod
    def post_message(self, part: Message, thread: str | None = None) -> str:
        """Post `part`, as a reply to the post `thread` if supported, and return the new post's id."""

    def post_idempotently(self, key: str, part: Message, thread: str | None = None) -> str:
        """Call `post_message`. Retries of `part` share `key`, for services that can deduplicate by it."""
        return self.post_message(part, thread)

    def edit_message(self, post_id: str, part: Message) -> bool:
        """Replace the content of the post `post_id`. Return False if that is unsupported or rejected."""
        return False

    @abstractmethod
    def verify_settings(self) -> str:
        """Test the settings without posting, and describe the destination. Raise `DeliveryError`."""

    def copy_with_address(self, address: str) -> Channel:
        """Return a copy of this channel that posts to the conversation `address`."""
        raise DeliveryError(f"{type(self).__name__} does not support address={address!r}", permanent=True)

    def get_connection_key(self) -> str | None:
        """Return a key that is equal for channels that share a bot, or None if chat is unavailable."""
        return None

    def is_default_conversation(self, conversation: str) -> bool:
        """Return whether `conversation` is the configured one. Return False if a lookup by name fails."""
        return False

    def receive_events(self, receive: ChatEventHandler, stop: threading.Event) -> None:
        """Pass each message and button press to `receive` until `stop` is set. Raise `DeliveryError`.

        An event is acknowledged only after `receive` returns. An exception from `receive` propagates, and the
        service then redelivers the event.
        """
        raise DeliveryError(f"{type(self).__name__} does not support chat", permanent=True)


def hash_settings(*settings: str) -> str:
    """Return a short hash that identifies a bot without revealing its token."""
    return hashlib.sha256("\n".join(settings).encode()).hexdigest()[:12]


def resolve_token(secret: SecretStr | None, channel_type: str, key: str = "token") -> str:
    """Return `secret` or its default variable, which is read on each use so that no Block saves it."""
    variable = DEFAULT_SECRET_VARIABLES[channel_type][key]
    token = (secret.get_secret_value() if secret else os.environ.get(variable, "")).strip()
    if not token:
        raise DeliveryError(f"the token is missing: set {variable}, or the channel's {key}", permanent=True)
    register_secret(token)
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise DeliveryError(f"{key} contains a space or another invalid character", permanent=True)
    return token


def escape_mentions(text: str) -> str:
    """Insert a word joiner into each `@name`, for services that detect mentions even in plain text."""
    return _MENTION.sub("@\u2060", text)


def _validate_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be a URL that starts with https:// or http://")
    return parts.geturl()


BaseUrl = Annotated[str, AfterValidator(_validate_url)]


def build_user_ids_validator(pattern: str, hint: str) -> BeforeValidator:
    """Return a validator for a list of user ids. It rejects names, because any user can choose any name."""

    def validate_ids(value: object) -> list[str]:
        raw_ids = cast(list[object], value) if isinstance(value, list | tuple) else [value]
        ids = [str(raw_id).strip() for raw_id in raw_ids]
        for user in ids:
            if not re.fullmatch(pattern, user):
                raise ValueError(f"{user!r} is not a user id: {hint}")
        return [user.upper() for user in ids]

    return BeforeValidator(validate_ids)

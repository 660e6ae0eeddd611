"""The Apprise channel: email, ntfy, Discord, Matrix, Pushover and other services."""

import html
import logging
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self, cast
from urllib.parse import unquote
from uuid import uuid4

from pydantic import BeforeValidator, Field, SecretStr, model_validator
lazy from apprise import Apprise, AppriseAsset, NotifyFormat, OverflowMode, PersistentStoreMode, conversion

from ...models.checks.readings import Status
from ...models.common.base import coerce_to_list
from ...models.common.home import Home
from ...models.common.masking import MASK, MIN_SECRET_LENGTH
from ...models.common.text import truncate_text
from ...models.common.times import SECOND
from ...models.notifications.notification import Message
from .base import Channel, DeliveryError, escape_mentions, hash_settings

MAX_URLS = 20
NOTIFY_TIMEOUT_S = 60
MAX_POST_INTERVAL_S = 30
SMS_LENGTH, MAX_MULTIPART_SMS_LENGTH = 160, 1600

_NOTIFY_TYPES = {None: "info", Status.OK: "success", Status.WARN: "warning", Status.UNKNOWN: "warning"}
_PRIORITIES: dict[str, dict[Status | None, object]] = {
    "NotifyNtfy": {Status.CRITICAL: "max", Status.ERROR: "high", Status.WARN: "low"},
    # Pushover's priority 2 repeats until it is acknowledged in Pushover, even after a recovery.
    "NotifyPushover": {Status.CRITICAL: 1, Status.WARN: -1},
    "NotifyGotify": {Status.CRITICAL: 10, Status.ERROR: 8, Status.WARN: 3},
}
"""By plugin class and severity. Other messages have the service's normal priority."""
_ALIAS_PREFIX = "pulse-"
_LOWEST_ALERT_PRIORITY = 5
_LINK_TEMPLATES = {"text": "\n\n{}", "markdown": "\n\n[Details](<{}>)", "html": '<br/><a href="{0}">{0}</a>'}

# Apprise reports errors only in its log.
_PERMANENT_ERROR = re.compile(
    r"error=4(?!08|09|25|29)\d\d\b"  # HTTP client errors, except those that ask for a retry
    r"|\(5\d\d, b?['\"]|was refused: 5\d\d\b"  # SMTP's permanent replies
)
_EXCEPTION_PREFIX = "Socket Exception: "
"""Starts the only debug record that holds a cause. The others contain the message and credentials."""
_NO_OPEN_ALERT = re.compile(r"No \w+ notification sent due to \(nothing to ")


class AppriseChannel(Channel):
    """One or more Apprise URLs, such as ntfy://my-topic."""

    _block_type_name = "Apprise Channel"
    _block_type_slug = "apprise-channel"

    url: SecretStr | None = None
    """The Apprise URL to send to."""
    urls: Annotated[list[SecretStr], BeforeValidator(coerce_to_list), Field(max_length=MAX_URLS)] = []
    """Several Apprise URLs, each of which receives every message."""

    _home: Home | None = None

    @model_validator(mode="after")
    def _require_url(self) -> Self:
        if not self._all_urls:
            raise ValueError('set url, such as url = "ntfy://my-topic", or a list of urls')
        return self

    @property
    def _all_urls(self) -> list[str]:
        raw_urls = (secret.get_secret_value().strip() for secret in (self.url, *self.urls) if secret)
        return list(dict.fromkeys(filter(None, raw_urls)))

    @property
    def min_post_interval(self) -> timedelta:
        # Despite its name, `request_rate_per_sec` is the interval between two requests.
        interval_s = max(_create_service(url).request_rate_per_sec for url in self._all_urls)
        return SECOND * min(interval_s, MAX_POST_INTERVAL_S)

    def set_home(self, home: Home) -> None:
        self._home = home

    def list_destinations(self) -> list[Channel]:
        return [self.model_copy(update={"url": SecretStr(url), "urls": []}) for url in self._all_urls]

    def split_message(self, message: Message) -> list[Message]:
        return [message]  # Apprise splits it by each service's own limit

    def post_message(self, part: Message, thread: str | None = None) -> str:
        return self.post_idempotently(uuid4().hex, part, thread)

    def post_idempotently(self, key: str, part: Message, thread: str | None = None) -> str:
        """Send `part`, and return the alias by which later messages in its thread update its alert."""
        alias = thread if thread and thread.startswith(_ALIAS_PREFIX) else _ALIAS_PREFIX + hash_settings(key)
        storage_directory = (self._home or Home.from_environment()).path / "apprise"
        with suppress(OSError):  # Apprise then keeps its state in memory
            storage_directory.mkdir(mode=0o700, exist_ok=True)
        for url in self._all_urls:
            _send_message(_create_service(url, storage_directory), url, part, alias)
        return alias

    def verify_settings(self) -> str:
        names = ", ".join(str(_create_service(url).service_name) for url in self._all_urls)
        return f"{names} (the URL is valid; `pulse doctor --send` tests the delivery)"


def _create_service(url: str, storage_directory: Path | None = None) -> Any:
    """Instantiate the plugin for `url`. It keeps access tokens and alert ids in `storage_directory`."""
    # Its records contain parts of the URL. `DeliveryError` reports them with those parts masked.
    logger = logging.getLogger("apprise")
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    storage_path = str(storage_directory) if storage_directory else None
    asset = AppriseAsset(storage_path=storage_path, storage_mode=PersistentStoreMode.FLUSH)
    service = cast(Any, Apprise).instantiate(url, asset=asset)
    if service is None or not service.enabled:
        scheme = re.match(r"\w+://", url)
        subject = f"the {scheme[0]} URL" if scheme else "a URL without a scheme such as ntfy://"
        hint = "check its format and its plugin's dependencies"
        raise DeliveryError(f"Apprise cannot use {subject}; {hint}", permanent=True)
    if "overflow=" not in url.lower():
        service.overflow_mode = OverflowMode.TRUNCATE if _is_sms_service(service) else OverflowMode.SPLIT
    return service


def _is_sms_service(service: Any) -> bool:
    has_phone_number = any("phone" in name for name in service.template_tokens)
    return service.body_maxlen <= (MAX_MULTIPART_SMS_LENGTH if has_phone_number else SMS_LENGTH)


def _send_message(service: Any, url: str, message: Message, alias: str) -> None:
    # Opsgenie and Jira otherwise identify an alert by its title, which differs in its recovery.
    if hasattr(service, "alias") and hasattr(service, "entity") and not (service.alias or service.entity):
        service.alias = alias
    priority = _PRIORITIES.get(type(service).__name__, {}).get(message.severity)
    if priority is not None and not service.parse_url(url).get("priority"):
        service.priority = priority
    if _notify_service(service, url, message):
        return
    if service.action != "map":
        raise DeliveryError(
            f"{service.service_name} has no alert for action={service.action}", permanent=True
        )
    service.action, service.priority = "new", _LOWEST_ALERT_PRIORITY
    _notify_service(service, url, message)


def _notify_service(service: Any, url: str, message: Message) -> bool:
    """Return False if the plugin sent nothing, because it has no alert to close or annotate."""
    with cast(Any, Apprise)(service).notify(
        **_build_content(service, message),
        notify_type=_NOTIFY_TYPES.get(message.severity, "failure"),
        timeout=NOTIFY_TIMEOUT_S,
        log_level=logging.DEBUG,
    ) as result:
        if result:
            return not any(_NO_OPEN_ALERT.match(entry.message) for entry in result.logs())
        log_lines = dict.fromkeys(
            entry.message.removeprefix(_EXCEPTION_PREFIX)
            for entry in result.logs()
            if entry.level in ("WARNING", "ERROR", "CRITICAL") or _is_smtp_reply(entry.message)
        )
        error_text = "; ".join(log_lines) or result.status.name.lower()
        reason = f"{service.service_name} failed: {_mask_url_parts(error_text, url)}"
        raise DeliveryError(reason, permanent=bool(_PERMANENT_ERROR.search(error_text)))


def _is_smtp_reply(log_line: str) -> bool:
    return log_line.startswith(_EXCEPTION_PREFIX) and bool(re.search(r"\([45]\d\d, b?['\"]", log_line))


def _build_content(service: Any, message: Message) -> dict[str, str]:
    """Return the `title`, `body` and `body_format` arguments of `Apprise.notify`."""
    has_title_field = service.title_maxlen > 0
    # A service truncates a long title, so the body repeats such a title in full.
    repeats_title = has_title_field and len(message.headline) > service.title_maxlen
    content = message.model_copy(update={"title": message.title if repeats_title else "", "url": ""})
    title, body = map(escape_mentions, (message.headline, content.to_plain_text() or message.headline))
    body_format = service.resolve_format("text").value if message.url else "text"
    link_target = html.escape(message.url) if body_format == "html" else message.url
    link = link_target and _LINK_TEMPLATES[body_format].format(link_target)
    if service.overflow_mode == OverflowMode.TRUNCATE:
        capacity = service.body_maxlen - (0 if has_title_field else len(f"{title}\r\n"))
        link = link if len(link) < capacity else ""
        body = truncate_text(body, max(capacity - len(link), 1))
    if body_format != "text":
        convert_text = cast(Any, conversion).convert_between
        body = convert_text(NotifyFormat.TEXT, NotifyFormat(body_format), body)
        if not has_title_field:  # Apprise prepends it to the body
            title = convert_text(NotifyFormat.TEXT, NotifyFormat(body_format), title)
    return {"title": title, "body": body + link, "body_format": body_format}


def _mask_url_parts(text: str, url: str) -> str:
    """Mask every component of `url` in `text`, since any of them may be a secret."""
    words = re.split(r"[/:@?&=]+", url.partition("://")[2])
    for word in sorted({*words, *map(unquote, words)}, key=len, reverse=True):
        if len(word) >= MIN_SECRET_LENGTH:
            text = text.replace(word, MASK)
    return text

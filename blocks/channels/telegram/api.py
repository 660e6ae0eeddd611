"""Calls Telegram's Bot API and classifies its errors."""

import logging
from dataclasses import dataclass, field
from typing import Any, cast

lazy import httpx

from ....models.common.masking import mask_secrets
from ....models.common.text import format_exception
from ..base import TIMEOUT_S, DeliveryError, Json

_ERROR_HINTS = {
    401: "check the bot's token",
    403: "send the bot a message first, or add it to the group",
    404: "check the bot's token",
    409: "another program is polling this bot: stop it, or create a separate bot for Pulse",
}
_WEBHOOK_HINT = "this bot has a webhook: remove it with deleteWebhook, or create a separate bot for Pulse"


def _mask_token(record: logging.LogRecord) -> bool:
    record.msg, record.args = mask_secrets(record.getMessage()), None
    return True


# httpx logs each request's URL, which for Telegram contains the token.
logging.getLogger("httpx").addFilter(_mask_token)


class TelegramApiError(DeliveryError):
    def __init__(self, status: int, reply: Json) -> None:
        details: Json = reply.get("parameters") or {}
        description = str(reply.get("description", ""))
        has_webhook = status == 409 and "webhook" in description.lower()
        hint = _WEBHOOK_HINT if has_webhook else _ERROR_HINTS.get(status)
        super().__init__(
            f"Telegram returned {status} {description}{f'; {hint}' if hint else ''}",
            permanent=has_webhook or (400 <= status < 500 and status not in (408, 409, 429)),
            retry_after=details.get("retry_after"),
        )
        self.migrated_chat_id: int | None = details.get("migrate_to_chat_id")


@dataclass(frozen=True)
class TelegramClient:
    base_url: str
    token: str = field(repr=False)

    def call_api(self, method: str, body: Json, client: httpx.Client | None = None) -> Any:
        url = f"{self.base_url}/bot{self.token}/{method}"
        try:
            response = (client or httpx).post(url, json=body, timeout=TIMEOUT_S + body.get("timeout", 0))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DeliveryError(f"Telegram is unreachable: {format_exception(error)}") from None
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not isinstance(reply, dict) or "ok" not in reply:
            raise DeliveryError(f"Telegram returned HTTP {response.status_code} without a valid API response")
        if not reply["ok"]:
            raise TelegramApiError(response.status_code, cast(Json, reply))
        return cast(Json, reply)["result"]

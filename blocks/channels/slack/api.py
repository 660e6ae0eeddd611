"""Calls Slack's Web API and classifies its errors."""

import logging
from http.client import HTTPException
from typing import Any, cast

lazy from slack_sdk import WebClient
lazy from slack_sdk.errors import SlackApiError, SlackClientError

from ....models.common.text import format_exception
from ..base import TIMEOUT_S, DeliveryError, Json

SILENT_LOGGER = logging.Logger("slack", logging.CRITICAL)
"""Discards the libraries' connection errors, which the callers report once."""

_AUTH_ERROR_CODES = ("invalid_auth", "not_authed", "token_revoked", "token_expired")
_ERROR_HINTS = {
    "channel_not_found": "check the channel's id; a private channel must invite the bot",
    "not_in_channel": "invite the bot to the channel",
    "is_archived": "the channel is archived",
    "missing_scope": "add the scope chat:write and reinstall the app",
    "not_allowed_token_type": "use the bot's token, which starts with xoxb-",
    **dict.fromkeys(_AUTH_ERROR_CODES, "check the bot's token"),
    "account_inactive": "the app was removed from the workspace",
}
_TRANSIENT_CODES = {
    *("ratelimited", "rate_limited", "request_timeout", "team_added_to_org", "org_login_required"),
    *("internal_error", "fatal_error", "service_unavailable"),
}


class SlackResponseError(DeliveryError):
    def __init__(self, code: str) -> None:
        hint = f": {_ERROR_HINTS[code]}" if code in _ERROR_HINTS else ""
        super().__init__(f"Slack returned {code}{hint}", permanent=code not in _TRANSIENT_CODES)
        self.code = code


def call_api(base_url: str, token: str, method: str, **arguments: Json) -> Json:
    # No SDK retries: after a dropped connection they could post twice without the outbox knowing.
    client = WebClient(token, base_url, TIMEOUT_S, retry_handlers=[], logger=SILENT_LOGGER)
    try:
        return cast(Json, cast(Any, client).api_call(method, **arguments).data)
    except SlackApiError as error:
        raise _build_delivery_error(cast(Any, error).response) from None
    except (OSError, HTTPException, SlackClientError) as error:
        raise DeliveryError(f"Slack is unreachable: {format_exception(error)}") from None


def _build_delivery_error(response: Any) -> DeliveryError:
    status: int = response.status_code
    code = str(response.get("error", "")) if isinstance(response.data, dict) else ""
    if status == 429:
        header = str(response.headers.get("Retry-After", ""))
        retry_after = int(header) if header.isdecimal() else None
        return DeliveryError("Slack's rate limit was reached", retry_after=retry_after)
    if status < 500 and code.isidentifier():
        return SlackResponseError(code)
    return DeliveryError(f"Slack returned HTTP {status} without a valid API response")

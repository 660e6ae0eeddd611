"""Builds `[channels.NAME]` tables from the settings of notification providers."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import cast
from urllib.parse import urlsplit

from .plan import Settings
from .secret_values import Secret, UnsupportedError, expand_variables, has_variables, quote_url_part


class ProviderSettings:
    """A provider's settings. It records which keys were read, so that the others can be reported."""

    def __init__(self, values: Mapping[str, object], environment: Mapping[str, str]) -> None:
        self._values, self._environment = values, environment
        self._read_keys = set[str]()

    def get_text(self, key: str, default: str | None = None) -> str:
        """Return the value of `key`, which is required if `default` is None. A list is comma-separated."""
        self._read_keys.add(key)
        value = self._values.get(key)
        items = cast(list[object], value) if isinstance(value, list) else [value]
        text = ",".join(str(item).strip() for item in items if item and isinstance(item, str | int))
        if not text and default is None:
            raise UnsupportedError(f"{key} is not set")
        return text or default or ""

    def get_expanded(self, key: str, default: str | None = None) -> str:
        return expand_variables(self.get_text(key, default), self._environment)

    def get_quoted(self, key: str) -> str:
        return quote_url_part(self.get_text(key))

    def get_targets(self, key: str) -> str:
        return _quote_targets(self.get_expanded(key))

    def list_unread_keys(self) -> list[str]:
        return [key for key, value in self._values.items() if value and key not in self._read_keys]


ChannelBuilder = Callable[[ProviderSettings], Settings]


def _quote_targets(targets: str) -> str:
    """Return a comma-separated list as the segments of a URL path."""
    return "/".join(quote_url_part(target.strip()) for target in targets.split(","))


def build_apprise_channel(url: str, **parameters: str) -> Settings:
    query = "&".join(f"{key}={quote_url_part(value)}" for key, value in parameters.items() if value)
    return {"type": "apprise", "url": Secret(url + ("&" if "?" in url else "?") + query if query else url)}


def build_server_channel(
    scheme: str, server_url: str, path: str = "", credentials: Iterable[str] = (), **parameters: str
) -> Settings:
    """Return the channel of a self-hosted service. Apprise appends `s` to `scheme` for HTTPS."""
    try:
        server = urlsplit(server_url)
    except ValueError:
        server = None
    if not server or server.scheme not in ("http", "https"):
        raise UnsupportedError("the server URL must start with http:// or https://")
    userinfo = ":".join(quote_url_part(part) for part in credentials if part)
    authority = f"{userinfo}@{server.netloc}" if userinfo else server.netloc
    url = f"{scheme}{server.scheme.removeprefix('http')}://{authority}{server.path.rstrip('/')}/{path}"
    return build_apprise_channel(url, **parameters)


def build_webhook_channel(url: str, pattern: str, **parameters: str) -> Settings:
    """Return a channel for a webhook URL, which Apprise accepts as it is if it matches `pattern`."""
    if not has_variables(url) and not re.match(f"https://{pattern}", url):
        raise UnsupportedError("Apprise does not recognize the host of the webhook URL")
    return build_apprise_channel(url, **parameters)


def build_slack_channel(url: str) -> Settings:
    return build_webhook_channel(url, r"hooks\.slack(-gov)?\.com/")


def build_discord_channel(url: str, thread: str = "") -> Settings:
    return build_webhook_channel(url, r"discord(app)?\.com/api/webhooks/", thread=thread)


def build_google_chat_channel(url: str) -> Settings:
    return build_webhook_channel(url, r"chat\.googleapis\.com/")


def build_teams_channel(url: str) -> Settings:
    return build_webhook_channel(url, r"[\w.:-]+/(powerautomate/.*)?workflows/")


def build_mattermost_channel(url: str, channel: str) -> Settings:
    server_url, _, token = url.rpartition("/hooks/")
    return build_server_channel("mmost", server_url, token, channel=channel)


def build_rocket_chat_channel(url: str, channel: str) -> Settings:
    server_url, _, token = url.rpartition("/hooks/")
    return build_server_channel("rocket", server_url, webhook=token, mode="webhook", to=channel)


def build_matrix_channel(server_url: str, token: str, room: str) -> Settings:
    return build_server_channel("matrix", server_url, quote_url_part(room), [token], mode="off")


def build_pushover_channel(user_key: str, token: str, device: str, sound: str) -> Settings:
    url = f"pover://{quote_url_part(user_key)}@{quote_url_part(token)}"
    return build_apprise_channel(url, to=device, sound=sound)


def build_signal_channel(api_url: str, sender: str, recipients: str) -> Settings:
    path = f"{quote_url_part(sender)}/{_quote_targets(recipients)}"
    return build_server_channel("signal", api_url.removesuffix("/v2/send"), path)


def build_sms_channel(
    scheme: str, account: str, secret: str, sender: str, recipients: str, **parameters: str
) -> Settings:
    """Return a Twilio or Vonage channel."""
    authority = f"{quote_url_part(account)}:{quote_url_part(secret)}@{quote_url_part(sender)}"
    return build_apprise_channel(f"{scheme}://{authority}/{_quote_targets(recipients)}", **parameters)


def build_pagerduty_channel(integration_key: str, region: str = "") -> Settings:
    """Apprise requires an API key, which the Events API does not use."""
    return build_apprise_channel(f"pagerduty://{quote_url_part(integration_key)}@unused", region=region)


def build_ntfy_channel(
    server_url: str, topic: str, token: str, user: str = "", password: str = ""
) -> Settings:
    credentials = [token] if token else [user, password]
    auth = "token" if token else ""
    return build_server_channel(
        "ntfy", server_url, quote_url_part(topic), credentials, mode="private", auth=auth
    )


def build_email_channel(host: str, port: str, user: str, password: str, **parameters: str) -> Settings:
    """Return an SMTP channel. `parameters` are Apprise's `from`, `to`, `cc`, `bcc`, `mode` and `verify`."""
    userinfo = f"{quote_url_part(user)}:{quote_url_part(password)}@" if password else ""
    scheme = "mailto" if parameters["mode"] == "insecure" else "mailtos"
    return build_apprise_channel(f"{scheme}://{userinfo}{host}:{port}", smtp=host, **parameters)


def build_telegram_channel(token: str, chat_id: str, topic_id: str, base_url: str) -> Settings:
    if not re.fullmatch(r"-?\d{1,20}|@\w+", chat_id) and not has_variables(chat_id):
        raise UnsupportedError("the chat id is neither a number nor an @name")
    if not re.fullmatch(r"\d{0,18}", topic_id):
        raise UnsupportedError("the topic id is not a number")
    return {
        "type": "telegram",
        "token": Secret(token),
        "chat_id": Secret(chat_id) if has_variables(chat_id) else chat_id,
        "topic_id": int(topic_id) if topic_id else None,
        "base_url": Secret(base_url) if base_url else None,
    }

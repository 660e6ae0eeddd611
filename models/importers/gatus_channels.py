"""The channel that replaces each of Gatus's alerting providers."""

from functools import partial

from ..common.addresses import is_loopback
from . import channels
from .channels import ChannelBuilder, ProviderSettings, build_apprise_channel, build_server_channel
from .plan import Settings


def _build_email_channel(provider: ProviderSettings) -> Settings:
    sender, port, password = (
        provider.get_text("from"),
        provider.get_expanded("port"),
        provider.get_text("password", ""),
    )
    host = provider.get_text("host")
    mode = "ssl" if port == "465" else "starttls" if password or not is_loopback(host) else "insecure"
    user = provider.get_text("username", sender)
    parameters = {"from": sender, "to": provider.get_text("to"), "mode": mode}
    return channels.build_email_channel(host, port, user, password, **parameters)


def _build_email_api_channel(scheme: str, provider: ProviderSettings) -> Settings:
    authority = f"{provider.get_quoted('api-key')}:{provider.get_text('from')}"
    return build_apprise_channel(f"{scheme}://{authority}/{provider.get_targets('to')}")


# The first imported channel is the default one, so the paging services are last.
CHANNEL_BUILDERS: dict[str, ChannelBuilder] = {
    "slack": lambda provider: channels.build_slack_channel(provider.get_text("webhook-url")),
    "discord": lambda provider: channels.build_discord_channel(provider.get_text("webhook-url")),
    "googlechat": lambda provider: channels.build_google_chat_channel(provider.get_text("webhook-url")),
    "teams-workflows": lambda provider: channels.build_teams_channel(provider.get_text("webhook-url")),
    "mattermost": lambda provider: channels.build_mattermost_channel(
        provider.get_expanded("webhook-url"), provider.get_text("channel", "")
    ),
    "rocketchat": lambda provider: channels.build_rocket_chat_channel(
        provider.get_expanded("webhook-url"), provider.get_text("channel", "")
    ),
    "matrix": lambda provider: channels.build_matrix_channel(
        provider.get_expanded("server-url", "https://matrix-client.matrix.org"),
        provider.get_text("access-token"),
        provider.get_text("internal-room-id"),
    ),
    "telegram": lambda provider: channels.build_telegram_channel(
        provider.get_text("token"),
        provider.get_text("id"),
        provider.get_expanded("topic-id", ""),
        provider.get_text("api-url", ""),
    ),
    "webex": lambda provider: channels.build_webhook_channel(
        provider.get_text("webhook-url"), r"(api\.ciscospark|webexapis)\.com/"
    ),
    "line": lambda provider: build_apprise_channel(
        f"line://{provider.get_quoted('channel-access-token')}/{provider.get_targets('user-ids')}"
    ),
    "email": _build_email_channel,
    "resend": partial(_build_email_api_channel, "resend"),
    "sendgrid": partial(_build_email_api_channel, "sendgrid"),
    "ntfy": lambda provider: channels.build_ntfy_channel(
        provider.get_expanded("url", "https://ntfy.sh"),
        provider.get_text("topic"),
        provider.get_text("token", ""),
    ),
    "gotify": lambda provider: build_server_channel(
        "gotify", provider.get_expanded("server-url"), provider.get_quoted("token")
    ),
    "pushover": lambda provider: channels.build_pushover_channel(
        provider.get_text("user-key"),
        provider.get_text("application-token"),
        provider.get_text("device", ""),
        provider.get_text("sound", ""),
    ),
    "bark": lambda provider: build_server_channel(
        "bark", provider.get_expanded("server-url", "https://api.day.app"), provider.get_quoted("device-key")
    ),
    "signal": lambda provider: channels.build_signal_channel(
        provider.get_expanded("api-url"), provider.get_text("number"), provider.get_expanded("recipients")
    ),
    "twilio": lambda provider: channels.build_sms_channel(
        "twilio",
        provider.get_text("sid"),
        provider.get_text("token"),
        provider.get_text("from"),
        provider.get_expanded("to"),
    ),
    "vonage": lambda provider: channels.build_sms_channel(
        "vonage",
        provider.get_text("api-key"),
        provider.get_text("api-secret"),
        provider.get_text("from"),
        provider.get_expanded("to"),
    ),
    "plivo": lambda provider: build_apprise_channel(
        f"plivo://{provider.get_quoted('auth-id')}@{provider.get_quoted('auth-token')}"
        f"/{provider.get_quoted('from')}/{provider.get_targets('to')}"
    ),
    "messagebird": lambda provider: build_apprise_channel(
        f"msgbird://{provider.get_quoted('access-key')}/{provider.get_quoted('originator')}"
        f"/{provider.get_targets('recipients')}"
    ),
    "signl4": lambda provider: build_apprise_channel(f"signl4://{provider.get_quoted('team-secret')}"),
    "opsgenie": lambda provider: build_apprise_channel(f"opsgenie://{provider.get_quoted('api-key')}"),
    "pagerduty": lambda provider: channels.build_pagerduty_channel(provider.get_text("integration-key")),
}

"""The channel that replaces each of Uptime Kuma's notification providers."""

from ..common.addresses import is_loopback
from . import channels
from .channels import ChannelBuilder, ProviderSettings, build_apprise_channel, build_server_channel
from .plan import Settings


def _build_email_channel(provider: ProviderSettings) -> Settings:
    password = provider.get_text("smtpPassword", "")
    host, port = provider.get_text("smtpHost"), provider.get_text("smtpPort")
    uses_starttls = (password or not is_loopback(host)) and not provider.get_text("smtpIgnoreSTARTTLS", "")
    mode = "ssl" if provider.get_text("smtpSecure", "") else "starttls" if uses_starttls else "insecure"
    parameters = {
        "from": provider.get_text("smtpFrom").replace('"', ""),
        "to": provider.get_text("smtpTo", ""),
        "cc": provider.get_text("smtpCC", ""),
        "bcc": provider.get_text("smtpBCC", ""),
        "mode": mode,
        "verify": "no" if provider.get_text("smtpIgnoreTLSError", "") else "",
    }
    user = provider.get_text("smtpUsername", "")
    return channels.build_email_channel(host, port, user, password, **parameters)


def _build_ntfy_channel(provider: ProviderSettings) -> Settings:
    method = provider.get_text("ntfyAuthenticationMethod", "usernamePassword")
    token, user, password = (
        provider.get_text(key, "") for key in ("ntfyaccesstoken", "ntfyusername", "ntfypassword")
    )
    return channels.build_ntfy_channel(
        provider.get_text("ntfyserverurl"),
        provider.get_text("ntfytopic"),
        token if method == "accessToken" else "",
        *((user, password) if method == "usernamePassword" else ()),
    )


CHANNEL_BUILDERS: dict[str, ChannelBuilder] = {
    "slack": lambda provider: channels.build_slack_channel(provider.get_text("slackwebhookURL")),
    "discord": lambda provider: channels.build_discord_channel(
        provider.get_text("discordWebhookUrl"), provider.get_text("threadId", "")
    ),
    "GoogleChat": lambda provider: channels.build_google_chat_channel(
        provider.get_text("googleChatWebhookURL")
    ),
    "teams": lambda provider: channels.build_teams_channel(provider.get_text("webhookUrl")),
    "mattermost": lambda provider: channels.build_mattermost_channel(
        provider.get_text("mattermostWebhookUrl"), provider.get_text("mattermostchannel", "")
    ),
    "rocket.chat": lambda provider: channels.build_rocket_chat_channel(
        provider.get_text("rocketwebhookURL"), provider.get_text("rocketchannel", "")
    ),
    "matrix": lambda provider: channels.build_matrix_channel(
        provider.get_text("homeserverUrl"),
        provider.get_text("accessToken"),
        provider.get_text("internalRoomId"),
    ),
    "telegram": lambda provider: channels.build_telegram_channel(
        provider.get_text("telegramBotToken"),
        provider.get_text("telegramChatID"),
        provider.get_text("telegramMessageThreadID", ""),
        provider.get_text("telegramServerUrl", ""),
    ),
    "smtp": _build_email_channel,
    "apprise": lambda provider: build_apprise_channel(provider.get_text("appriseURL")),
    "ntfy": _build_ntfy_channel,
    "gotify": lambda provider: build_server_channel(
        "gotify", provider.get_text("gotifyserverurl"), provider.get_quoted("gotifyapplicationToken")
    ),
    "pushover": lambda provider: channels.build_pushover_channel(
        provider.get_text("pushoveruserkey"),
        provider.get_text("pushoverapptoken"),
        provider.get_text("pushoverdevice", ""),
        provider.get_text("pushoversounds", ""),
    ),
    "pushbullet": lambda provider: build_apprise_channel(
        f"pbul://{provider.get_quoted('pushbulletAccessToken')}"
    ),
    "signal": lambda provider: channels.build_signal_channel(
        provider.get_text("signalURL"),
        provider.get_text("signalNumber"),
        provider.get_text("signalRecipients"),
    ),
    "twilio": lambda provider: channels.build_sms_channel(
        "twilio",
        provider.get_text("twilioAccountSID"),
        provider.get_text("twilioAuthToken"),
        provider.get_text("twilioFromNumber"),
        provider.get_text("twilioToNumber"),
        apikey=provider.get_text("twilioApiKey", ""),
    ),
    "Opsgenie": lambda provider: build_apprise_channel(
        f"opsgenie://{provider.get_quoted('opsgenieApiKey')}", region=provider.get_text("opsgenieRegion", "")
    ),
    "PagerDuty": lambda provider: channels.build_pagerduty_channel(
        provider.get_text("pagerdutyIntegrationKey"),
        "eu" if ".eu." in provider.get_text("pagerdutyIntegrationUrl", "") else "",
    ),
}

"""Apprise parses each imported provider's URL into the provider's own settings. Nothing is sent."""

import pytest
from apprise import Apprise

from prefect_pulse.models.importers import gatus_channels, kuma_channels
from prefect_pulse.models.importers.channels import ProviderSettings

SLACK_URL = "https://hooks.slack.com/services/T000/B000/abcdef"
DISCORD_URL = f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}"
GOOGLE_URL = "https://chat.googleapis.com/v1/spaces/AAAA/messages?key=k1&token=t1"
TEAMS_URL = f"https://a.logic.azure.com:443/workflows/{'a' * 32}/triggers/manual/paths/invoke?sig=s1"
HOOK_URL, SERVER_URL = "https://chat.test:8443/hooks/abc", "https://push.test:8443"
SID, KEY, PHONE, PASSWORD = "AC" + "a" * 32, "b" * 30, "+15551234567", "p@ss/w:rd%41#"

# The Gatus provider and its settings, the Kuma provider and its settings, and the plugin's attributes.
PROVIDERS = [
    ("slack", {"webhook-url": SLACK_URL}, "slack", {"slackwebhookURL": SLACK_URL}, {"token_c": "abcdef"}),
    (
        "discord",
        {"webhook-url": DISCORD_URL},
        "discord",
        {"discordWebhookUrl": DISCORD_URL},
        {"webhook_id": "1" * 18},
    ),
    (
        "googlechat",
        {"webhook-url": GOOGLE_URL},
        "GoogleChat",
        {"googleChatWebhookURL": GOOGLE_URL},
        {"webhook_token": "t1"},
    ),
    ("teams-workflows", {"webhook-url": TEAMS_URL}, "teams", {"webhookUrl": TEAMS_URL}, {"signature": "s1"}),
    (
        "mattermost",
        {"webhook-url": HOOK_URL},
        "mattermost",
        {"mattermostWebhookUrl": HOOK_URL},
        {"token": "abc", "port": 8443, "secure": True},
    ),
    (
        "rocketchat",
        {"webhook-url": f"{HOOK_URL}/def"},
        "rocket.chat",
        {"rocketwebhookURL": f"{HOOK_URL}/def"},
        {"webhook": "abc/def", "host": "chat.test"},
    ),
    (
        "matrix",
        {"server-url": SERVER_URL, "access-token": "syt_a", "internal-room-id": "!r:push.test"},
        "matrix",
        {"homeserverUrl": SERVER_URL, "accessToken": "syt_a", "internalRoomId": "!r:push.test"},
        {"rooms": ["!r:push.test"], "password": "syt_a", "user": None},
    ),
    (
        "email",
        {
            "host": "smtp.test",
            "port": "587",
            "username": "a@b.test",
            "password": PASSWORD,
            "from": "f@b.test",
            "to": "t@b.test",
        },
        "smtp",
        {
            "smtpHost": "smtp.test",
            "smtpPort": 587,
            "smtpUsername": "a@b.test",
            "smtpPassword": PASSWORD,
            "smtpFrom": '"Kuma" <f@b.test>',
            "smtpTo": "t@b.test",
        },
        {
            "user": "a@b.test",
            "password": PASSWORD,
            "smtp_host": "smtp.test",
            "port": 587,
            "secure_mode": "starttls",
            "targets": [(False, "t@b.test")],
        },
    ),
    *(
        (
            "email",
            {"host": host, "port": "25", "from": "f@b.test", "to": "t@b.test"},
            "smtp",
            {"smtpHost": host, "smtpPort": 25, "smtpFrom": "f@b.test", "smtpTo": "t@b.test"},
            {"smtp_host": host, "port": 25, "secure_mode": mode},
        )
        for host, mode in (("smtp.test", "starttls"), ("localhost", "insecure"))
    ),
    (
        "ntfy",
        {"url": SERVER_URL, "topic": "ops", "token": "tk_a"},
        "ntfy",
        {
            "ntfyserverurl": SERVER_URL,
            "ntfytopic": "ops",
            "ntfyAuthenticationMethod": "accessToken",
            "ntfyaccesstoken": "tk_a",
        },
        {"topics": ["ops"], "token": "tk_a", "host": "push.test"},
    ),
    (
        "gotify",
        {"server-url": f"{SERVER_URL}/sub/", "token": "A.b"},
        "gotify",
        {"gotifyserverurl": f"{SERVER_URL}/sub", "gotifyapplicationToken": "A.b"},
        {"token": "A.b", "fullpath": "/sub/"},
    ),
    (
        "pushover",
        {"user-key": "u" * 30, "application-token": KEY},
        "pushover",
        {"pushoveruserkey": "u" * 30, "pushoverapptoken": KEY},
        {"token": KEY, "user_key": "u" * 30},
    ),
    (
        "signal",
        {"api-url": SERVER_URL, "number": PHONE, "recipients": [PHONE]},
        "signal",
        {"signalURL": f"{SERVER_URL}/v2/send", "signalNumber": PHONE, "signalRecipients": PHONE},
        {"source": PHONE, "targets": [PHONE]},
    ),
    (
        "twilio",
        {"sid": SID, "token": KEY, "from": PHONE, "to": PHONE},
        "twilio",
        {"twilioAccountSID": SID, "twilioAuthToken": KEY, "twilioFromNumber": PHONE, "twilioToNumber": PHONE},
        {"account_sid": SID, "source": PHONE},
    ),
    (
        "opsgenie",
        {"api-key": KEY},
        "Opsgenie",
        {"opsgenieApiKey": KEY, "opsgenieRegion": "eu"},
        {"apikey": KEY},
    ),
    (
        "pagerduty",
        {"integration-key": KEY},
        "PagerDuty",
        {"pagerdutyIntegrationKey": KEY},
        {"integration_key": KEY},
    ),
    (
        "sendgrid",
        {"api-key": "SG.a.b", "from": "f@b.test", "to": "t@b.test"},
        None,
        None,
        {"apikey": "SG.a.b", "from_email": "f@b.test", "targets": ["t@b.test"]},
    ),
    ("bark", {"device-key": "abc"}, None, None, {"targets": ["abc"], "host": "api.day.app"}),
    (
        "webex",
        {"webhook-url": f"https://webexapis.com/v1/webhooks/incoming/{'a' * 80}"},
        None,
        None,
        {"token": "a" * 80},
    ),
    (
        "line",
        {"channel-access-token": "aB/c+d=", "user-ids": ["U1", "U2"]},
        None,
        None,
        {"token": "aB/c+d=", "targets": ["U1", "U2"]},
    ),
    (
        "resend",
        {"api-key": "re_a", "from": "f@b.test", "to": "t@b.test"},
        None,
        None,
        {"apikey": "re_a", "targets": ["t@b.test"]},
    ),
    (
        "vonage",
        {"api-key": "k1", "api-secret": "s1", "from": PHONE, "to": [PHONE]},
        None,
        None,
        {"apikey": "k1", "secret": "s1", "targets": [PHONE[1:]]},
    ),
    (
        "plivo",
        {"auth-id": "M" * 20, "auth-token": "t" * 40, "from": PHONE, "to": [PHONE]},
        None,
        None,
        {"auth_id": "M" * 20, "token": "t" * 40, "targets": [PHONE]},
    ),
    (
        "messagebird",
        {"access-key": "k" * 25, "originator": PHONE, "recipients": PHONE},
        None,
        None,
        {"apikey": "k" * 25, "targets": [PHONE[1:]]},
    ),
    ("signl4", {"team-secret": "abc"}, None, None, {"secret": "abc"}),
    (None, None, "pushbullet", {"pushbulletAccessToken": "o.aBc"}, {"accesstoken": "o.aBc"}),
]


@pytest.mark.parametrize("row", PROVIDERS, ids=lambda row: row[0] or row[2])
def test_apprise_parses_the_provider_url(row):
    for module, name, values in ((gatus_channels, *row[:2]), (kuma_channels, *row[2:4])):
        if name:
            provider = ProviderSettings(values, {})
            service = Apprise.instantiate(module.CHANNEL_BUILDERS[name](provider)["url"].value)
            assert {key: getattr(service, key) for key in row[4]} == row[4]
            assert not provider.list_unread_keys()

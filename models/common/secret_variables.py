"""The environment variables that supply a service's secret when its table omits it."""

DEFAULT_SECRET_VARIABLES = {
    "anthropic": {"api_key": "ANTHROPIC_API_KEY"},
    "openai": {"api_key": "OPENAI_API_KEY"},
    "slack": {"token": "SLACK_BOT_TOKEN", "app_token": "SLACK_APP_TOKEN"},
    "telegram": {"token": "TELEGRAM_BOT_TOKEN"},
    "clickup": {"token": "CLICKUP_API_TOKEN"},
    "gworkspace": {"client_secret": "GOOGLE_CLIENT_SECRET"},
}
"""By type and key. `pulse service` and `pulse deploy` pass these variables on."""

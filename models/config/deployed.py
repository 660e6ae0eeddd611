"""The configuration that `pulse deploy` stores for workers. It contains no secrets."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, cast

from ..common.base import Model
from ..common.config_errors import validate_table
from ..heartbeat.settings import parse_heartbeat_json
from .settings import Config, Table

LITERAL_SECRET_PREFIX = "PULSE_SECRET_"
"""Prefix of the variable name generated for a secret that is written literally in the file."""
WATCHDOG_SECRET = f"{LITERAL_SECRET_PREFIX}WATCHDOG_URL"


class DeployedConfig(Model):
    pool: str
    deployed_at: datetime
    table: Table
    """`pulse.toml`, with each secret replaced by `{ env = "NAME" }`."""
    heartbeat_json: str = ""
    heartbeat_prompt: str = ""

    def build_config(self, secrets: Mapping[str, str] = {}) -> Config:
        """Build the `Config`. A name not in `secrets` stays a reference; read-only commands never use it."""
        table = _resolve_secrets(self.table, secrets) | {"watchdog_url": secrets.get(WATCHDOG_SECRET)}
        config = validate_table(Config, table)
        if self.heartbeat_json:
            return config.model_copy(update={"heartbeat": parse_heartbeat_json(self.heartbeat_json.encode())})
        return config


def _resolve_secrets(value: Any, secrets: Mapping[str, str]) -> Any:
    match value:
        case {"env": str(name), **others} if not others and name in secrets:
            return secrets[name]
        case dict():
            return {key: _resolve_secrets(item, secrets) for key, item in cast(Table, value).items()}
        case list():
            return [_resolve_secrets(item, secrets) for item in cast(list[object], value)]
        case _:
            return value

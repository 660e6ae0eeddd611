"""Splits a configuration into a `DeployedConfig` for the database, and secrets for a Block."""

import os
import shlex
import tomllib
from collections.abc import Callable
from hashlib import sha256
from typing import Any, cast

from pydantic import BaseModel, SecretStr

from ...models.brain.model_settings import ModelSettings
from ...models.common.base import normalize_case
from ...models.common.config_errors import ConfigError
from ...models.common.masking import is_secret_name, mask_secrets
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.common.times import get_utc_now
from ...models.config.deployed import LITERAL_SECRET_PREFIX, WATCHDOG_SECRET, DeployedConfig
from ...models.config.settings import HEARTBEAT_JSON, Table, read_config_bytes
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.heartbeat.prompt import read_instructions


def build_config_bundle(resolved: ResolvedConfig, pool: str) -> tuple[DeployedConfig, dict[str, str]]:
    """Return the deployed configuration and its secrets. `resolved` must already be validated."""
    home, config, secrets = resolved.home, resolved.config, dict[str, str]()
    table = tomllib.loads(read_config_bytes(home.config).decode("utf-8-sig"))
    table["timezone"] = config.timezone.key  # otherwise each worker would use its local time zone
    table.pop("database_url", None)
    if table.pop("watchdog_url", None) and config.watchdog_url:
        secrets[WATCHDOG_SECRET] = config.watchdog_url.get_secret_value()

    def extract_section(section: Table, model: BaseModel, *key_path: str) -> Table:
        section_type = str(normalize_case(section.get("type", key_path[0])))
        variables = DEFAULT_SECRET_VARIABLES.get(section_type, {})
        implied = {key: {"env": name} for key, name in variables.items() if os.environ.get(name, "").strip()}
        return {
            key: _extract_secrets(value, _contains_secret(getattr(model, key, None)), secrets, *key_path, key)
            for key, value in (implied | section).items()
        }

    if ping_key := table.get("web", {}).get("ping_key"):
        table["web"]["ping_key"] = _extract_secrets(ping_key, True, secrets, "web", "ping_key")
    if "block" not in config.brain:
        brain_table = _add_key_reference(table.get("brain", {}), resolved.brain)
        for name, model in resolved.brain.models.items():
            brain_table["models"][name] = _add_key_reference(brain_table["models"][name], model)
        table["brain"] = extract_section(brain_table, resolved.brain, "brain")
    builders: dict[str, Callable[[str], BaseModel]] = {
        "checks": lambda name: resolved.checks[name],
        "tools": lambda name: resolved.tools[name],
        "mcp": lambda name: resolved.mcp_servers[name],
        "channels": resolved.get_channel,
        "collectors": resolved.build_collector,
    }
    for kind, build in builders.items():
        for name, section in table.get(kind, {}).items():
            if "block" not in section:
                table[kind][name] = extract_section(section, build(name), kind, name)
    for name, action in config.actions.items():
        if action.masked_command != shlex.join(action.command):
            raise ConfigError(
                f"actions.{name}.command: a deployed command must not contain a secret; "
                "move it into a script on the host, or into a variable in pass_environment"
            )
    for task in table.get("tasks", {}).values():
        task["prompt"] = mask_secrets(task["prompt"])  # it is masked before an LLM call anyway

    deployed = DeployedConfig(
        pool=pool,
        deployed_at=get_utc_now(),
        table=table,
        heartbeat_json=read_config_bytes(home.path / HEARTBEAT_JSON).decode("utf-8-sig"),
        heartbeat_prompt=mask_secrets(read_instructions(home)) if config.heartbeat else "",
    )
    # Round-trip through JSON as a worker does, which converts TOML times to strings.
    return DeployedConfig.model_validate_json(deployed.model_dump_json()), secrets


def _add_key_reference(section: Table, model: ModelSettings) -> Table:
    """Return `section` with a reference to the variable that supplies this model's API key, if any."""
    variable = model.api_key_variable
    is_set = variable and os.environ.get(variable, "").strip()
    return {"api_key": {"env": variable}} | section if is_set else section


def _extract_secrets(value: Any, is_secret: bool, secrets: dict[str, str], *key_path: str) -> Any:
    """Move each secret in `value` into `secrets`, and return `value` with references in their place."""
    match value:
        case {"env": str(name), **others} if not others:
            secrets[name] = os.environ[name]
            return {"env": name}
        case dict():
            items = cast(Table, value).items()
            return {key: _extract_secrets(item, is_secret, secrets, *key_path, key) for key, item in items}
        case list():
            items = enumerate(cast(list[object], value))
            return [_extract_secrets(item, is_secret, secrets, *key_path, str(i)) for i, item in items]
        case str() if is_secret or is_secret_name(key_path[-1]) or mask_secrets(value) != value:
            name = LITERAL_SECRET_PREFIX + sha256(repr(key_path).encode()).hexdigest()[:16].upper()
            secrets[name] = value
            return {"env": name}
        case _:
            return value


def _contains_secret(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_secret, cast(Table, value).values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_secret, cast(list[object], value)))
    return isinstance(value, SecretStr)

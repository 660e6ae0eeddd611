"""The `[mcp.NAME]` table: an MCP server whose allowlisted tools the LLM may call."""

import json
import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, StringConstraints, field_validator, model_validator

from ...models.common.base import coerce_to_list
from ...models.common.command_line import Command
from ...models.common.config_errors import ConfigError, validate_table
from ...models.common.times import MINUTE, Duration
from ...models.config.settings import Table
from ...models.mcp import build_tool_name
from ..checks.http_requests import Headers, Url
from ..checks.types.command import Environment
from .base import ToolSource

MAX_TOOL_COUNT = 64
"""For all servers together. With the built-in tools, it stays below OpenAI's limit of 128."""

_ToolName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128)]
_KEYS_BY_TRANSPORT = {"command": {"env"}, "url": {"headers", "verify", "ca_file", "proxy"}}


class McpClientSettings(ToolSource):
    tools: Annotated[tuple[_ToolName, ...], BeforeValidator(coerce_to_list)]
    """The allowlist: the exact names of the tools that the LLM may call without approval."""
    command: Command | None = None
    """Starts a server on stdio. A list of arguments, or a string that is split at unquoted spaces."""
    env: Environment = {}
    """The environment of `command`, which otherwise gets only HOME, LOGNAME, PATH, SHELL, TERM and USER."""
    url: Url | None = Field(None, repr=False)
    """The Streamable HTTP endpoint of a server. It is never sent to the LLM."""
    headers: Headers = {}
    """Request headers for `url`. Their values are masked."""
    verify: bool = True
    """Whether to verify the TLS certificate of `url`."""
    ca_file: Path | None = None
    """A PEM file of CA certificates to trust instead of the default ones."""
    proxy: Url | None = Field(None, repr=False)
    """The proxy URL. Proxy environment variables are ignored."""
    idle_timeout: Duration = 5 * MINUTE
    """The time after the last call at which the server is stopped, or its connection is closed."""

    @field_validator("tools")
    @classmethod
    def _validate_allowlist(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or any("*" in name for name in names):
            raise ValueError('list each allowed tool by its exact name, like ["git_log", "git_diff"]')
        return tuple(dict.fromkeys(names))

    @field_validator("idle_timeout")
    @classmethod
    def _validate_idle_timeout(cls, timeout: timedelta) -> timedelta:
        if timeout > timedelta(days=1):
            raise ValueError("must be at most 1 day")
        return timeout

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set exactly one of the keys command and url")
        other_transport = "url" if self.command else "command"
        if keys := _KEYS_BY_TRANSPORT[other_transport] & self.model_fields_set:
            raise ValueError(f"the key {min(keys)} applies only with {other_transport}")
        return self

    def compute_hash(self) -> str:
        """Return a hash of the settings that determine the server and its offered tools."""

        def serialize_value(value: object) -> str:
            return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

        fields = {key: value for key, value in self if key not in ("timeout", "idle_timeout")}
        return sha256(json.dumps(fields, default=serialize_value).encode()).hexdigest()[:16]


def build_client_settings(name: str, table: Table) -> McpClientSettings:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
        raise ConfigError(f"mcp.{name}: a server name must have 1 to 32 of the characters A-Z a-z 0-9 _ -")
    return validate_table(McpClientSettings, table, "mcp", name)


def validate_tool_names(servers: Mapping[str, McpClientSettings], user_tool_names: Collection[str]) -> None:
    """Raise `ConfigError` if two tools would have the same name for the LLM, or if there are too many."""
    if (tool_count := sum(len(settings.tools) for settings in servers.values())) > MAX_TOOL_COUNT:
        raise ConfigError(f"mcp: the allowlists have {tool_count} tools; the limit is {MAX_TOOL_COUNT}")
    key_paths = {name: f"tools.{name}" for name in user_tool_names}
    for server_name, settings in servers.items():
        for name in (build_tool_name(server_name, tool_name) for tool_name in settings.tools):
            if name in key_paths:
                raise ConfigError(f"mcp.{server_name}.tools: {key_paths[name]} already uses the name {name}")
            key_paths[name] = f"mcp.{server_name}"

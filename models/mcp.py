"""The `[mcp_server]` table, and the tool definitions of the MCP servers that Pulse calls."""

import re
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from .common.base import ConfigSection, Model, coerce_to_list, normalize_case
from .common.masking import Masked

MAX_TOOL_NAME_LENGTH = 64
"""The limit of the OpenAI API. Anthropic's is not lower."""

WritePermission = Annotated[Literal["acknowledge", "snooze", "notify"], BeforeValidator(normalize_case)]


class McpServerSettings(ConfigSection):
    allow: Annotated[tuple[WritePermission, ...], BeforeValidator(coerce_to_list)] = ()
    """The write tools to offer. Without any, the server is read-only."""
    include_private: bool = False
    """Whether clients can read the items and errors of private collectors."""
    http: bool = True
    """Whether the web listener serves `/mcp` to clients that send the token in `mcp-token`."""


class McpToolDefinition(Model):
    name: str
    """The name on the server."""
    description: str
    input_schema: dict[str, Any]


class McpToolListing(Model):
    """The result of listing the tools of one server."""

    settings_hash: str
    listed_at: datetime
    tools: tuple[McpToolDefinition, ...] = ()
    """Those in the allowlist that can be offered to an LLM."""
    problems: tuple[Masked, ...] = ()
    """Why other tools in the allowlist cannot be offered."""
    error: Masked = ""
    """Why the server could not be reached."""


def build_tool_name(server_name: str, tool_name: str) -> str:
    """Return the name for the LLM, which is valid in both APIs. No built-in tool's name contains `__`."""
    name = f"{server_name}__{tool_name}"
    sanitized_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if sanitized_name == name and len(name) <= MAX_TOOL_NAME_LENGTH:
        return name
    suffix = f"_{sha256(name.encode()).hexdigest()[:8]}"
    return sanitized_name[: MAX_TOOL_NAME_LENGTH - len(suffix)] + suffix

"""Offers the allowlisted tools of the MCP servers to the LLM."""

from datetime import timedelta
from functools import partial
from time import monotonic

from ...models.common.base import PulseError
from ...models.common.text import truncate_text
from ...models.common.times import format_duration
from ...models.mcp import build_tool_name
from ..runtime.context import Runtime
from ..tools.base import MAX_OUTPUT_BYTES
from ..tools.tool import Tool
from .discovery import get_listings, save_listing, start_refresh
lazy from ...blocks.mcp.session import McpConnectionError
lazy from .pool import POOL


def build_mcp_tools(runtime: Runtime, max_wait: timedelta) -> list[Tool]:
    """Return the tools of the available servers. `max_wait` limits the wait for those never listed."""
    servers = runtime.resolved.mcp_servers
    return [
        Tool(
            build_tool_name(server_name, definition.name),
            definition.description or f"The tool {definition.name} of the MCP server {server_name}.",
            definition.input_schema,
            partial(_call_tool, runtime, server_name, definition.name),
            servers[server_name].hard_timeout,
            is_user_defined=True,
        )
        for server_name, listing in get_listings(runtime, max_wait).items()
        if server_name in servers  # the configuration may have been reloaded
        for definition in listing.tools
    ]


def _call_tool(runtime: Runtime, server_name: str, tool_name: str, /, **arguments: object) -> str:
    settings = runtime.resolved.mcp_servers.get(server_name)
    if not settings or tool_name not in settings.tools:
        raise PulseError(f"The tool {tool_name} is not in the allowlist mcp.{server_name}.tools.")
    deadline, is_connected = monotonic() + settings.timeout.total_seconds(), False
    try:
        with POOL.borrow_session(runtime.home, settings, deadline, keep_alive=True) as (session, available):
            is_connected = True
            save_listing(runtime, server_name, settings, available)
            return truncate_text(session.call_tool(tool_name, arguments, deadline), MAX_OUTPUT_BYTES)
    except (McpConnectionError, TimeoutError) as error:
        if not is_connected:  # if the refresh fails too, prompts omit the server's tools
            start_refresh(runtime, server_name, settings)
        cause = str(error) or f"no result within {format_duration(settings.timeout)}"
        raise PulseError(f"The MCP server {server_name} failed: {cause}") from error

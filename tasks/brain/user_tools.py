"""Offers the configured tools to the LLM."""

from dataclasses import replace

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.times import SECOND
from ..tools.base import UserTool
lazy from ..mcp.tools import build_mcp_tools
lazy from ..runtime.context import Runtime
lazy from ..tools.tool import Tool

MCP_DISCOVERY_WAIT = 30 * SECOND
"""How long a prompt waits for an MCP server whose tools were never listed."""
URGENT_MCP_DISCOVERY_WAIT = 2 * SECOND
"""The same for a diagnosis, which an alert is waiting for."""


def build_user_tools(runtime: Runtime, *, is_urgent: bool = False) -> list[Tool]:
    """Return the tools of `[tools.NAME]` and `[mcp.NAME]`. Call it outside a transaction."""
    max_wait = URGENT_MCP_DISCOVERY_WAIT if is_urgent else MCP_DISCOVERY_WAIT
    return [*build_custom_tools(runtime), *(build_mcp_tools(runtime, max_wait) if runtime.config.mcp else ())]


def build_custom_tools(runtime: Runtime) -> list[Tool]:
    """Return those of `[tools.NAME]`. One that fails to load is offered, and returns its error."""
    return [_prepare_tool(name, tool, runtime.home) for name, tool in runtime.resolved.tools.items()]


def list_tool_errors(runtime: Runtime) -> list[str]:
    """Return an error for each unusable tool. This imports the user's modules, but calls no tool."""
    errors: list[str] = []
    gate = runtime.config.heartbeat.gate if runtime.config.heartbeat else ()
    for name, tool in runtime.resolved.tools.items():
        try:
            prepared = tool.to_tool(name, runtime.home)
            if name in gate:
                require_no_arguments(prepared)
        except PulseError as error:
            errors.append(f"tools.{name}: {error}")
    return errors


def require_no_arguments(tool: Tool) -> None:
    if required := ", ".join(tool.schema.get("required", ())):
        raise PulseError(f"{tool.name} can't be in the heartbeat's gate; give a default for {required}")


def _prepare_tool(name: str, tool: UserTool, home: Home) -> Tool:
    try:
        return replace(tool.to_tool(name, home), is_user_defined=True)
    except PulseError as error:
        message = f"This tool is broken: {error}."

    def raise_error(**_: object) -> str:
        raise PulseError(message)

    description = f"{tool.get_description(name)} {message}"
    return Tool(name, description, {"type": "object", "properties": {}}, raise_error, is_user_defined=True)

"""Tests each MCP server and its allowlist for `pulse doctor`. It calls no tool."""

from collections.abc import Iterator

from ...models.checks.readings import Status
from ...models.mcp import build_tool_name
from ..runtime.context import Runtime
from .discovery import start_refresh


def diagnose_mcp_servers(runtime: Runtime) -> Iterator[tuple[str, Status, str]]:
    servers = runtime.resolved.mcp_servers
    futures = {name: start_refresh(runtime, name, settings) for name, settings in servers.items()}
    for name, future in futures.items():
        listing, subject = future.result(), f"mcp {name}"
        if listing.tools:
            tool_names = (build_tool_name(name, tool.name) for tool in listing.tools)
            yield subject, Status.OK, f"offers {', '.join(tool_names)}"
        for problem in filter(None, (listing.error, *listing.problems)):
            yield subject, Status.ERROR, problem

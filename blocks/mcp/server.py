"""Serves a set of tools over MCP, on stdio or as an ASGI application."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Protocol

import anyio
from anyio import to_thread
from mcp import MCPError, stdio_server, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from ...models.common.masking import mask_secrets
from ...models.common.text import format_user_error
from ...models.mcp import McpToolDefinition

MAX_REQUEST_BYTES = 64 * 1024
MAX_CONCURRENT_CALLS = 4
"""Further calls wait, so that a client cannot take all threads and database connections."""


class ToolProvider(Protocol):
    instructions: str

    def list_tools(self) -> list[tuple[McpToolDefinition, bool]]:
        """Return each tool, and whether it is read-only."""
        ...

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Return the result, and whether it is an error."""
        ...


class McpServer:
    def __init__(self, provider: ToolProvider) -> None:
        self._provider = provider
        self._limiter = anyio.CapacityLimiter(MAX_CONCURRENT_CALLS)
        self._server = Server[Any](
            "pulse",
            version=version("prefect-pulse"),
            instructions=provider.instructions,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )

    async def serve_stdio(self) -> None:
        """Serve until stdin closes. Meanwhile the SDK redirects other writes to stdout to stderr."""
        async with stdio_server() as (read_stream, write_stream):
            await self._server.run(read_stream, write_stream, self._server.create_initialization_options())

    async def serve_asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one authenticated request. No session is kept, so nothing runs between requests."""
        manager = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    async def _list_tools(
        self, _context: ServerRequestContext[Any], _params: object
    ) -> types.ListToolsResult:
        try:
            definitions = await to_thread.run_sync(self._provider.list_tools, limiter=self._limiter)
        except Exception as error:
            raise MCPError(types.INTERNAL_ERROR, mask_secrets(format_user_error(error))) from error
        tools = [
            types.Tool(
                name=definition.name,
                description=definition.description,
                input_schema=definition.input_schema,
                annotations=types.ToolAnnotations(read_only_hint=is_read_only, destructive_hint=False),
            )
            for definition, is_read_only in definitions
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, _context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            text, is_error = await to_thread.run_sync(
                self._provider.call_tool, params.name, params.arguments or {}, limiter=self._limiter
            )
        except Exception as error:
            text, is_error = mask_secrets(format_user_error(error)), True
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=is_error)

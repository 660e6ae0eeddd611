"""A blocking client for one MCP server. Its event loop has a thread that ends with the connection."""

import asyncio
import json
import math
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any, cast

import anyio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ...models.common.base import PulseError
from ...models.common.text import format_user_error, truncate_text
from ...models.common.times import format_duration
from ...models.mcp import McpToolDefinition
from .transports import HttpTransport, StdioTransport

MAX_LISTING_PAGES, MAX_ERROR_LENGTH = 20, 1000


class McpConnectionError(PulseError):
    """The server did not start, or the connection has ended."""


class McpSession:
    """Connects on construction. A `deadline` is a value of `time.monotonic`."""

    def __init__(self, transport: StdioTransport | HttpTransport, start_timeout: timedelta) -> None:
        self._transport, self._start_timeout = transport, start_timeout
        self._loop = asyncio.new_event_loop()
        self._scope: anyio.CancelScope | None = None
        self._is_closing = False
        self._client = Future[Client]()
        self._end_reason = Future[str]()
        threading.Thread(target=self._run_loop, name="pulse-mcp", daemon=True).start()

    @property
    def is_started(self) -> bool:
        return self._client.done()

    def list_tools(self, deadline: float) -> list[McpToolDefinition]:
        return self._send_request(_list_tools, deadline)

    def call_tool(self, name: str, arguments: dict[str, Any], deadline: float) -> str:
        """Return the result as text. Raise `PulseError` if the tool failed, or `TimeoutError`."""
        result = self._send_request(lambda client: client.call_tool(name, arguments), deadline)
        text = "\n".join(map(_format_content, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise PulseError(text or "The tool reported an error.")
        return text

    def close(self) -> None:
        """Begin to disconnect. The SDK closes a child's stdin, then sends SIGTERM, then SIGKILL."""

        def cancel_scope() -> None:
            if self._scope:
                self._scope.cancel()

        self._is_closing = True
        with suppress(RuntimeError):  # the loop is already closed
            self._loop.call_soon_threadsafe(cancel_scope)

    def wait_until_closed(self, deadline: float) -> bool:
        return bool(wait([self._end_reason], max(deadline - monotonic(), 0)).done)

    def _send_request[T](self, send: Callable[[Client], Awaitable[T]], deadline: float) -> T:
        async def run_request() -> T:
            return await send(self._client.result())

        self._wait_for(self._client, deadline)
        coroutine = run_request()
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:  # the loop is already closed
            coroutine.close()
            raise self._build_connection_error() from None
        try:
            return self._wait_for(future, deadline)
        except ConnectionClosedError, SessionNotFoundError, CancelledError:
            raise self._build_connection_error() from None
        except MCPError as error:
            raise PulseError(f"The server returned an error: {error}") from error
        finally:
            with suppress(RuntimeError):
                future.cancel()

    def _wait_for[T](self, future: Future[T], deadline: float) -> T:
        futures: list[Future[Any]] = [future, self._end_reason]
        wait(futures, max(deadline - monotonic(), 0), "FIRST_COMPLETED")
        if future.done():
            return future.result()
        raise self._build_connection_error() if self._end_reason.done() else TimeoutError()

    def _build_connection_error(self) -> McpConnectionError:
        self.close()
        # The cause, such as a network error or the last lines of stderr, is known only after the shutdown.
        has_ended = self.wait_until_closed(monotonic() + 0.5)
        reason = (self._end_reason.result() if has_ended else "") or "the connection was closed"
        detail = self._transport.describe_failure()
        return McpConnectionError(
            truncate_text(f"{reason} ({detail})" if detail else reason, MAX_ERROR_LENGTH)
        )

    def _run_loop(self) -> None:
        reason = ""
        try:
            reason = asyncio.run(self._hold_connection(), loop_factory=lambda: self._loop)
        except Exception as error:
            reason = _describe_error(error)
        finally:
            self._end_reason.set_result(reason)

    async def _hold_connection(self) -> str:
        """Stay connected until `close` is called. Return the reason if it ends before that."""
        with anyio.move_on_after(self._start_timeout.total_seconds()) as self._scope:
            if self._is_closing:
                return ""
            # Without callbacks, the server can request neither sampling, nor roots, nor user input.
            async with Client(
                self._transport.open_streams(), cache=None, validate_tool_results=False
            ) as client:
                self._scope.deadline = math.inf
                self._client.set_result(client)
                await anyio.sleep_forever()
        return "" if self._is_closing else f"no response within {format_duration(self._start_timeout)}"


async def _list_tools(client: Client) -> list[McpToolDefinition]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_LISTING_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return [
        McpToolDefinition(name=tool.name, description=tool.description or "", input_schema=tool.input_schema)
        for tool in tools
    ]


def _format_content(content: types.ContentBlock) -> str:
    match content:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"(link to {content.name}: {content.uri})"
        case _:
            return f"({content.type} content is omitted)"


def _describe_error(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = cast(ExceptionGroup[Exception], error).exceptions[0]
    if isinstance(error, ConnectionClosedError):
        return "the connection was closed"
    return str(error) if isinstance(error, MCPError) else format_user_error(error)

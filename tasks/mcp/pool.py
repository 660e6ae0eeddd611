"""The connections to MCP servers. Each opens on demand, and closes when it is idle and at exit."""

import atexit
import threading
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from ...blocks.mcp.session import McpConnectionError, McpSession
from ...blocks.mcp.transports import HttpTransport, StdioTransport
from ...models.common.home import Home
from ...models.common.times import SECOND
from ...models.mcp import McpToolDefinition
from ..checks.tls_contexts import get_tls_context
from ..tools.mcp_settings import McpClientSettings

START_TIMEOUT = 30 * SECOND
"""Longer than a call's default timeout, since `npx` or `uvx` may first download the server."""
EXIT_TIMEOUT_S = 5

type _Key = tuple[Home, str]


@dataclass(eq=False)
class _Connection:
    key: _Key
    session: McpSession
    user_count: int = 0
    idle_deadline: float = 0
    idle_timer: threading.Timer | None = None


class ConnectionPool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reusable: dict[_Key, _Connection] = {}
        self._sessions: list[McpSession] = []
        """Includes those that are still shutting down."""

    @contextmanager
    def borrow_session(
        self, home: Home, settings: McpClientSettings, deadline: float, *, keep_alive: bool
    ) -> Generator[tuple[McpSession, list[McpToolDefinition]]]:
        """Yield a live session and its tools. `keep_alive` keeps it open for `idle_timeout` afterwards.

        Listing the tools detects a server that died while idle, without sending a tool call twice.
        """
        while True:
            connection, is_listed = self._acquire_connection(home, settings), False
            is_reused = connection.session.is_started
            try:
                tools = connection.session.list_tools(deadline)
                is_listed = True
                yield connection.session, tools
                return
            except McpConnectionError:
                self._retire_connection(connection)
                if is_listed or not is_reused:
                    raise
            except TimeoutError:
                if connection.session.is_started:  # a slow start continues, for the next call
                    self._retire_connection(connection)
                raise
            finally:
                self._release_connection(connection, settings.idle_timeout.total_seconds() * keep_alive)

    def close_all(self) -> None:
        """Close every session, and wait up to `EXIT_TIMEOUT_S` for the child processes to exit."""
        with self._lock:
            sessions = list(self._sessions)
            for connection in self._reusable.values():
                if connection.idle_timer:
                    connection.idle_timer.cancel()
            self._reusable.clear()
        deadline = monotonic() + EXIT_TIMEOUT_S
        for session in sessions:
            session.close()
        for session in sessions:
            session.wait_until_closed(deadline)

    def _acquire_connection(self, home: Home, settings: McpClientSettings) -> _Connection:
        key = home, settings.compute_hash()
        with self._lock:
            connection = self._reusable.get(key)
            if connection and connection.idle_timer:
                connection.idle_timer.cancel()
            if not connection or connection.session.wait_until_closed(0):
                session = McpSession(_build_transport(home, settings), START_TIMEOUT)
                self._sessions = [
                    *(item for item in self._sessions if not item.wait_until_closed(0)),
                    session,
                ]
                connection = self._reusable[key] = _Connection(key, session)
            connection.user_count += 1
            return connection

    def _retire_connection(self, connection: _Connection) -> None:
        """Make later calls use a new connection. Calls in progress keep this one until they end."""
        with self._lock:
            if self._reusable.get(connection.key) is connection:
                del self._reusable[connection.key]

    def _release_connection(self, connection: _Connection, idle_timeout_s: float) -> None:
        with self._lock:
            connection.user_count -= 1
            connection.idle_deadline = max(connection.idle_deadline, monotonic() + idle_timeout_s)
            self._close_if_idle(connection)

    def _close_if_idle(self, connection: _Connection) -> None:
        with self._lock:
            if connection.user_count:
                return
            remaining_s = connection.idle_deadline - monotonic()
            if remaining_s > 0 and self._reusable.get(connection.key) is connection:
                connection.idle_timer = threading.Timer(remaining_s, self._close_if_idle, [connection])
                connection.idle_timer.daemon = True
                connection.idle_timer.start()
            else:
                self._retire_connection(connection)
                connection.session.close()


def _build_transport(home: Home, settings: McpClientSettings) -> StdioTransport | HttpTransport:
    if settings.url:
        headers = {name: value.get_secret_value().strip() for name, value in settings.headers.items()}
        ca_file = settings.ca_file and home.resolve_path(settings.ca_file)
        return HttpTransport(settings.url, headers, get_tls_context(settings.verify, ca_file), settings.proxy)
    environment = {name: value.get_secret_value() for name, value in settings.env.items()}
    return StdioTransport(settings.command or (), environment, home.path)


POOL = ConnectionPool()
atexit.register(POOL.close_all)

"""HTTP code shared by the API port and the peer port: request bodies, JSON responses and listeners."""

import asyncio
import errno
import ssl
from collections.abc import Callable
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from ..models.common.base import PulseError
from ..models.hub.envelope import MAX_FRAME_BYTES, InvalidMessageError, MessageTooLargeError, encode_json
from .write_buffer import wrap_buffered

KEEP_ALIVE_S = 120


def get_bearer_token(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


async def read_body(receive: Receive) -> bytearray:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise InvalidMessageError("the request body is incomplete")
        body += message["body"]
        if len(body) > MAX_FRAME_BYTES:
            raise MessageTooLargeError(f"the request exceeds {MAX_FRAME_BYTES:,} bytes")
        if not message["more_body"]:
            return body


class JsonResponse:
    """An ASGI JSON response. It also accepts encoded JSON, so a stored envelope needs no re-encoding."""

    def __init__(self, content: str | dict[str, Any], status: int = 200) -> None:
        self._body = (content if isinstance(content, str) else encode_json(content)).encode()
        self._status = status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(self._body))]
        if self._status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await send({"type": "http.response.start", "status": self._status, "headers": headers})
        await send({"type": "http.response.body", "body": self._body})


def build_error_response(status: int, reason: object) -> JsonResponse:
    return JsonResponse({"error": str(reason)}, status)


class _BufferedHttpProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        # Uvicorn writes the headers and the body of a response separately.
        super().connection_made(transport if self.ws_protocol_class else wrap_buffered(transport))


class HttpListener:
    """Uvicorn's HTTP protocol without its server, which installs signal handlers and polls at 10 Hz."""

    def __init__(
        self,
        setting_name: str,
        app: ASGIApp,
        upgrade: Callable[[], asyncio.Protocol] | None = None,
        lifetime_s: float | None = None,
    ) -> None:
        self._setting_name, self._lifetime_s = setting_name, lifetime_s
        self._config = Config(
            app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            log_level="error",
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._config.load()
        if upgrade:

            def create_ws_protocol(**_: object) -> asyncio.Protocol:
                return upgrade()

            self._config.ws_protocol_class = cast(Any, create_ws_protocol)
        self._state = ServerState()
        self._server: asyncio.Server | None = None
        self._address: tuple[object, ...] = ()

    async def start_listening(self, host: str, port: int, context: ssl.SSLContext | None = None) -> None:
        """Listen on `host` and `port`, closing any previous listener. Open connections are kept."""
        if (host, port, context) == self._address:
            return
        self.stop_listening()
        try:
            self._server = await asyncio.get_running_loop().create_server(
                self._create_connection, host or None, port, ssl=context, backlog=1024
            )
        except OSError as error:
            reason = f"cannot be opened: {error.strerror}"
            if error.errno == errno.EADDRINUSE:
                reason = f"is in use; stop that process, or change `{self._setting_name}` in the registry"
            raise PulseError(f"port {port} on {host or 'every interface'} {reason}") from None
        self._address = (host, port, context)

    def stop_listening(self) -> None:
        if self._server:
            self._server.close()
        self._server, self._address = None, ()

    async def drain_connections(self, timeout_s: float) -> None:
        """Stop listening, wait up to `timeout_s` for in-flight requests, and close all connections."""
        self.stop_listening()
        for connection in list(self._state.connections):
            connection.shutdown()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=timeout_s)
        for connection in list(self._state.connections):
            connection.transport.close()

    def _create_connection(self) -> asyncio.Protocol:
        connection = _BufferedHttpProtocol(self._config, self._state, {})
        if self._lifetime_s:
            asyncio.get_running_loop().call_later(self._lifetime_s, self._expire_connection, connection)
        return connection

    def _expire_connection(self, connection: HttpToolsProtocol) -> None:
        if connection in self._state.connections:  # excludes connections upgraded to WebSocket
            connection.transport.abort()

"""`/mcp`, the MCP server over Streamable HTTP. The SDK is imported by the first authenticated request."""

import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..tasks.chat.deployment_control import DeploymentControl
from ..tasks.runtime.context import Runtime
from .access import AccessControl
from .logins import MCP_TOKEN_FILE
lazy from ..blocks.mcp.server import McpServer
lazy from ..tasks.mcp_server.provider import PulseToolProvider


class McpEndpoint:
    def __init__(
        self,
        runtime: Runtime,
        access: AccessControl,
        deployments: DeploymentControl,
        render_error: Callable[[Request, Exception], Response],
    ) -> None:
        self._runtime, self._access, self._deployments = runtime, access, deployments
        self._render_error = render_error
        self._lock = threading.Lock()
        self._server: McpServer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            application = (await run_in_threadpool(self._authorize_request, request)).serve_asgi
        except Exception as error:
            application = self._render_error(request, error)
        await application(scope, receive, send)

    def _authorize_request(self, request: Request) -> McpServer:
        """Return the server if `request` may use it. Raise 401, 403 or 404 otherwise."""
        config = self._runtime.config
        if not config.mcp_server.http:
            raise HTTPException(404, "MCP over HTTP is disabled by `http = false` under [mcp_server].")
        # The Host header is not trusted here, because DNS rebinding makes it match a foreign origin.
        own_origins = {
            f"{url.scheme}://{url.netloc}".lower()
            for url in map(urlsplit, (config.web.url, config.web.local_url))
        }
        if (origin := request.headers.get("origin")) is not None and origin.lower() not in own_origins:
            raise HTTPException(403, "The Origin header does not match the URL of Pulse.")
        self._access.verify_token(request, MCP_TOKEN_FILE)
        with self._lock:
            if not self._server:
                self._server = McpServer(
                    PulseToolProvider(lambda: self._runtime, self._deployments.list_names)
                )
            return self._server

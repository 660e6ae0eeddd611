"""The loopback listener of `[intake] port`, which serves only webhooks."""

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from ...models.common.base import PulseError
from ...models.common.token_files import ensure_token
from ...tasks.orchestration.environment import LOOPBACK
from ...tasks.runtime.context import Runtime
from ...utils.asgi_server import BackgroundServer
from ...web.logins import INTAKE_TOKEN_FILE
from ...web.webhook_api import receive_webhook


class WebhookServer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._server = BackgroundServer(self._serve_asgi, "webhooks")

    def listen_on(self, port: int) -> None:
        """Move to `port`. If binding fails or the token file is invalid, raise `PulseError`."""
        ensure_token(self._runtime.home, INTAKE_TOKEN_FILE)
        try:
            self._server.listen_on(LOOPBACK, port)
        except OSError:
            raise PulseError(f"port {port} is in use or not allowed; change `port` under [intake]") from None

    def close(self) -> None:
        self._server.close()

    async def _serve_asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await receive_webhook(self._runtime, Request(scope, receive))
        await response(scope, receive, send)

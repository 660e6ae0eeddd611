"""Runs an ASGI application with uvicorn in a background thread."""

import asyncio
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

_TICK_INTERVAL_S = 0.5


class LowPollServer(uvicorn.Server):
    async def main_loop(self) -> None:
        """Tick less often. A tick only sets the Date header and checks for signals; no request waits."""
        while not await self.on_tick(0):
            await asyncio.sleep(_TICK_INTERVAL_S)


class BackgroundServer:
    def __init__(self, app: ASGIApp, name: str) -> None:
        self._app, self._name = app, name
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None
        self.address: tuple[str, int] | None = None

    def listen_on(self, host: str, port: int) -> None:
        """Start listening, or move to a new address. If binding raises `OSError`, the old address stays."""
        if self.address == (host, port):
            return
        if self.address and self.address[1] == port:  # the old socket would conflict with the new one
            self.close()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        self.close()
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = LowPollServer(config)
        thread = threading.Thread(
            target=server.run, args=[[listener]], name=f"pulse-{self._name}", daemon=True
        )
        thread.start()
        self._running, self.address = (server, thread), (host, port)

    def close(self) -> None:
        if self._running:
            (server, thread), self._running, self.address = self._running, None, None
            server.should_exit = True
            thread.join()

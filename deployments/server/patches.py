"""All patches of the local Prefect server's process. No setting has the same effects.

They rely on internals of `prefect` and `burner-redis`, so `pyproject.toml` sets an upper bound on both.
"""

import asyncio
import re
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

from burner_redis import pubsub  # pyright: ignore[reportMissingTypeStubs]
from prefect.server.api import background_workers, server
from prefect.server.database.configurations import AioSqliteConfiguration
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

POLL_INTERVAL = timedelta(seconds=2)


def share_app(app: Starlette) -> None:
    """Give `app` to the server's in-process API clients. Each would spend 0.2 s on finding it in a cache."""
    module: Any = server
    module.create_app = lambda: app


def reduce_background_polling() -> None:
    """Slow down the loops in which an idle server polls for background work."""
    workers: Any = background_workers
    workers.Worker = partial(
        workers.Worker, minimum_check_interval=POLL_INTERVAL, scheduling_resolution=POLL_INTERVAL
    )

    # Two cancellation listeners each dispatch a read to a thread ten times a second.
    subscriber: Any = pubsub.PubSub
    original_get = subscriber._queue_get

    async def get_throttled(self: Any, timeout: float | None) -> Any:
        if timeout and self._queue.empty():
            await asyncio.sleep(POLL_INTERVAL.total_seconds() / 2)
            timeout = 0.0
        return await original_get(self, timeout)

    subscriber._queue_get = get_throttled


# Only these routes: elsewhere a transaction may open a second one, which would deadlock on the first.
_WRITE_ROUTES = re.compile(r"/api/(deployments|flow_runs|artifacts)/")
_is_writer = ContextVar("pulse-is-writer", default=False)


def serialize_sqlite_writes(app: Starlette) -> None:
    """Make requests to `_WRITE_ROUTES` wait for the write lock instead of failing with HTTP 503.

    Prefect begins most transactions as readers. SQLite rejects one that writes after another commit.
    """
    configuration: Any = AioSqliteConfiguration
    original_begin = configuration.begin_transaction

    def begin_transaction(self: object, session: object, with_for_update: bool = False) -> object:
        return original_begin(self, session, with_for_update or _is_writer.get())

    configuration.begin_transaction = begin_transaction
    app.add_middleware(_mark_write_requests)


def _mark_write_requests(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        with _is_writer.set(bool(_WRITE_ROUTES.match(scope.get("path", "")))):
            await app(scope, receive, send)

    return handle_request

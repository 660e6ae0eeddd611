"""The routes that need no login: pings and webhooks, which have their own tokens."""

from functools import cache

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..tasks.runtime.context import Runtime
lazy from .ping_api import PingApi
lazy from .webhook_api import receive_webhook

_PING_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def build_push_routes(runtime: Runtime) -> list[Route]:
    """Each handler's module is imported on its first request."""

    @cache
    def get_ping_api() -> PingApi:
        return PingApi(runtime)

    async def handle_healthchecks(request: Request) -> Response:
        return await get_ping_api().receive_healthchecks_ping(request)

    async def handle_kuma(request: Request) -> Response:
        return await get_ping_api().receive_kuma_push(request)

    async def handle_gatus(request: Request) -> Response:
        return await get_ping_api().receive_gatus_push(request)

    async def handle_webhook(request: Request) -> Response:
        return await receive_webhook(runtime, request)

    return [
        Route("/ping/{path:path}", handle_healthchecks, methods=_PING_METHODS),
        Route("/api/push/{path:path}", handle_kuma, methods=_PING_METHODS),
        Route("/api/v1/endpoints/{key}/external", handle_gatus, methods=["POST"]),
        Route("/alerts", handle_webhook, methods=["POST", "PUT"]),
        Route("/alerts/{source:path}", handle_webhook, methods=["POST", "PUT"]),
    ]

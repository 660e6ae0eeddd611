"""Builds each route of Prefect's API at its first request.

Building a route creates the validators of its parameters and its response, and Pulse uses few of the routes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from prefect.server.utilities.server import PrefectRouter
from starlette.routing import BaseRoute, Match, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass
class _DeclaredRoute:
    path: str
    add_route: Callable[[], None]
    route: BaseRoute | None = None

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return compile_path(self.path.rstrip("/"))[0]


_declarations: dict[int, tuple[PrefectRouter, list[_DeclaredRoute]]] = {}
"""By `id` of the router, which is not hashable."""


def defer_routes() -> None:
    """Call it before `prefect.server.api.server` is imported."""
    add_route, match_request = PrefectRouter.add_api_route, PrefectRouter.matches

    def declare_route(router: PrefectRouter, path: str, endpoint: Any, **options: Any) -> None:
        _, declared_routes = _declarations.setdefault(id(router), (router, []))
        add_declared = partial(add_route, router, path, endpoint, **options)
        declared_routes.append(_DeclaredRoute(router.prefix + path, add_declared))

    def build_and_match(router: PrefectRouter, scope: Scope) -> tuple[Match, Scope]:
        path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        if id(router) in _declarations and path.startswith(router.prefix):
            # A trailing slash is ignored, because the router redirects between both forms.
            _build_routes(*_declarations[id(router)], path.rstrip("/"))
        return match_request(router, scope)

    router_class: Any = PrefectRouter
    router_class.add_api_route, router_class.matches = declare_route, build_and_match


def build_routes_for_schema(app: ASGIApp) -> ASGIApp:
    """A middleware that builds every route before the OpenAPI schema is generated."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").endswith("/openapi.json"):
            for router, declared_routes in _declarations.values():
                _build_routes(router, declared_routes, None)
        await app(scope, receive, send)

    return handle_request


def _build_routes(router: PrefectRouter, declared_routes: list[_DeclaredRoute], path: str | None) -> None:
    """Build the routes that match `path`, or all routes if it is None."""
    missing = [
        item for item in declared_routes if not item.route and (path is None or item.pattern.match(path))
    ]
    for declared in missing:
        declared.add_route()
        declared.route = router.routes[-1]
    if missing:
        # The first match wins, so `/count` must stay before `/{id}`. WebSocket routes are not deferred.
        indexes = {id(item.route): index for index, item in enumerate(declared_routes)}
        router.routes.sort(key=lambda route: indexes.get(id(route), -1))

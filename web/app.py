"""The Starlette application: routes, authentication and error responses."""

import logging
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from ..models.common.base import PulseError
from ..models.common.masking import mask_secrets
from ..models.common.text import format_exception
from ..store import StoreError
from ..tasks.chat.deployment_control import DeploymentControl
from ..tasks.runtime.context import Runtime
from .access import AccessControl
from .actions import ACTIONS, Form
from .change_api import ChangeApi
from .mcp_endpoint import McpEndpoint
from .notify_api import NotifyApi, parse_json_fields
from .pages import Pages
from .push_routes import build_push_routes
from .rendering import get_base_path, render_page
lazy from .prometheus import render_metrics

log = logging.getLogger(__name__)

MAX_FORM_BYTES = 64 * 1024
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

type _Handler = Callable[[Request, Form], Response]


class WebApplication:
    def __init__(self, runtime: Runtime, deployments: DeploymentControl) -> None:
        self._runtime, self._access = runtime, AccessControl(runtime)
        pages = Pages(runtime, deployments)
        views = {
            "/": pages.show_overview,
            "/checks/{name:path}": pages.show_check,
            "/incidents": pages.show_incidents,
            "/incidents/{id:int}": pages.show_incident,
            "/briefing": pages.show_briefing,
            "/system": pages.show_system,
        }
        handlers: list[tuple[str, str, _Handler]] = [
            *(("GET", path, self._require_login(view)) for path, view in views.items()),
            ("GET", "/login", lambda request, _: self._render_login(request.query_params.get("next", ""))),
            ("POST", "/login", self._start_session),
            ("POST", "/logout", self._end_session),
            ("POST", "/actions/{action}", self._run_action),
            ("GET", "/metrics", self._export_metrics),
            ("POST", "/api/changes", ChangeApi(runtime, self._access).record_change),
            ("POST", "/api/notify", NotifyApi(runtime, self._access).queue_message),
        ]
        routes = [
            Route(path, self._wrap_handler(handler), methods=[method]) for method, path, handler in handlers
        ]
        routes += build_push_routes(runtime)
        routes.append(Route("/mcp", McpEndpoint(runtime, self._access, deployments, self._render_error)))
        static_files = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
        self._router = Starlette(routes=[*routes, static_files], exception_handlers={404: self._render_error})

    async def serve_asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve each path with and without that of `public_url`, and add `_HEADERS` to every response."""
        base_path = get_base_path(self._runtime.config)
        if base_path and f"{scope['path']}/".startswith(f"{unquote(base_path)}/"):
            scope["path"] = scope["path"].removeprefix(unquote(base_path)) or "/"
            scope["raw_path"] = scope["raw_path"].removeprefix(base_path.encode())

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._router(scope, receive, send_with_headers)

    def _wrap_handler(self, handler: _Handler) -> Callable[[Request], Awaitable[Response]]:
        """Read the form, and run `handler` in a thread, because the database calls block."""

        async def handle_request(request: Request) -> Response:
            try:
                form: Form = {}
                if request.method == "POST":
                    self._access.verify_origin(request)
                    form = await _read_form(request)
                return await run_in_threadpool(handler, request, form)
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                return self._render_error(request, error)

        return handle_request

    def _require_login(self, view: Callable[[Request, str], Response]) -> _Handler:
        return lambda request, _: view(request, self._access.authenticate_user(request))

    def _start_session(self, request: Request, form: Form) -> Response:
        user, next_path = form.get("user", "").strip(), form.get("next", "")
        try:
            self._access.verify_login(request, user, form.get("password", "").strip())
        except HTTPException as error:
            response = self._render_login(next_path, error.status_code, error.detail)
            response.headers.update(error.headers or {})
            return response
        response = self._build_redirect(next_path)
        self._access.start_session(request, response, user)
        return response

    def _end_session(self, _request: Request, _form: Form) -> Response:
        response = self._build_redirect("/login")
        self._access.end_session(response)
        return response

    def _run_action(self, request: Request, form: Form) -> Response:
        user = self._access.authenticate_user(request)
        if not (action := ACTIONS.get(request.path_params["action"])):
            raise HTTPException(404, f"There is no such action. The actions are: {', '.join(ACTIONS)}.")
        action(self._runtime, form, user)
        return self._build_redirect(form.get("next", ""))

    def _export_metrics(self, request: Request, _form: Form) -> Response:
        self._access.verify_metrics_token(request)
        return render_metrics(self._runtime)

    def _render_login(self, next_path: str, status_code: int = 200, error: str = "") -> Response:
        return render_page("login.html", self._runtime.config, status_code, next_path=next_path, error=error)

    def _render_error(self, request: Request, error: Exception) -> Response:
        """Respond with a page to a browser, and with plain text to a script."""
        if not isinstance(error, HTTPException | PulseError):
            log.error(
                "The web page failed on %s: %s", request.url.path, format_exception(error), exc_info=error
            )
            error = HTTPException(
                500, "Pulse failed to render this page. Its terminal or log has the details."
            )
        elif isinstance(error, PulseError):
            is_invalid_request = request.method == "POST" and not isinstance(error, StoreError)
            error = HTTPException(400 if is_invalid_request else 503, mask_secrets(str(error)))
        headers = dict(error.headers or {})
        if "text/html" not in request.headers.get("accept", ""):
            if error.status_code == 401:
                headers.setdefault("WWW-Authenticate", 'Basic realm="Pulse", charset="UTF-8"')
            return PlainTextResponse(f"{error.detail}\n".encode(errors="replace"), error.status_code, headers)
        if error.status_code == 401 and not headers:
            path = request.scope["raw_path"].decode("latin-1") + (
                f"?{request.url.query}" if request.url.query else ""
            )
            return self._build_redirect(
                f"/login?{urlencode({'next': path if request.method == 'GET' else '/'})}"
            )
        response = render_page("error.html", self._runtime.config, error.status_code, message=error.detail)
        response.headers.update(headers)
        return response

    def _build_redirect(self, path: str) -> Response:
        """Redirect to `path` if it is a path of this site, and to the overview otherwise."""
        is_local = path.startswith("/") and path.isprintable() and "\\" not in path and path[1:2] != "/"
        return RedirectResponse(get_base_path(self._runtime.config) + (path if is_local else "/"), 303)


async def _read_form(request: Request) -> Form:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"The form is larger than {MAX_FORM_BYTES:,} bytes.")
    if request.url.path.endswith("/api/notify") and body.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        return parse_json_fields(bytes(body))
    return dict(parse_qsl(body.decode(errors="replace")))

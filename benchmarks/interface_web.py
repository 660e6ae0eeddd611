"""Timings of the web listener's pages and routes, and of the MCP tools."""

import json
from base64 import b64encode
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from urllib.parse import urlencode

from anyio.from_thread import start_blocking_portal
from history_generator import LOG, LOG_PATTERN
from interface_harness import JOB, REQUEST_COUNT, TOKEN
from interface_http import open_response
from mcp import Client
from mcp_reads import CALLS, build_stdio_transport, open_http_transport
from status_page import serve_web

from prefect_pulse.models.common.token_files import ensure_token
from prefect_pulse.tasks.operations.actions import get_incident_actions
from prefect_pulse.tasks.runtime.context import Runtime
from prefect_pulse.utils.pid_lock import acquire_home_lock
from prefect_pulse.web import logins
from prefect_pulse.web.pages import RANGES

PAGES = (
    "/",
    "/?q=c1",
    *(f"/checks/c1?range={label}" for label in RANGES),
    f"/checks/{LOG}",
    "/incidents",
    "/incidents?check=c1",
    "/incidents/1",
    "/briefing",
    "/system",
    "/login",
    "/static/pulse.css",
)
PING_ROUTES = (
    ("GET", f"/ping/{TOKEN}"),
    ("GET", f"/api/push/{TOKEN}"),
    ("POST", f"/api/v1/endpoints/{JOB}/external?success=true"),
)
WRITE_CALLS = (
    ("acknowledge_incident", {"name": "c0"}),
    ("snooze_incident", {"name": "c1", "duration": "1h"}),
    ("send_notification", {"text": "Hello"}),
)


@contextmanager
def _simulate_running_pulse(instance):
    """Yield the open incident. With the lock and current states, Pulse responds as if it ran the checks."""
    with ExitStack() as stack:
        stack.callback(acquire_home_lock(instance.home).release_lock)
        yield instance.add_targets()


def measure_web(instance, stopwatch):
    home, indexes = instance.home, count()
    user, password = next(iter(logins.load_logins(home).items()))
    login_headers = {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}

    def measure_route(method, path, form=None, *, token=None, runs=REQUEST_COUNT, build_body=None):
        def send_request():
            body = build_body() if build_body else form and urlencode(form).encode()
            headers = None if token else login_headers
            with open_response(instance.web_port, method, path, body, token, headers) as response:
                response.read()

        if stopwatch.is_selected(label := f"`{method} {path.replace(TOKEN, 'TOKEN')}`"):
            if runs > 1:
                send_request()  # a route's first request includes imports and template compilation
            stopwatch.measure_call(label, send_request, runs=runs)

    with _simulate_running_pulse(instance) as incident, ExitStack() as stack:
        start_server = partial(stack.enter_context, serve_web(home, instance.web_port))
        stopwatch.measure_call("`pulse web`, until it listens", start_server, runs=1)
        for path in PAGES:
            measure_route("GET", path)
        instance.refresh_states()
        measure_route("GET", "/metrics", token=ensure_token(home, logins.METRICS_TOKEN_FILE))
        measure_route("POST", "/login", {"user": user, "password": password})
        measure_route("POST", "/logout")
        measure_route("POST", "/actions/acknowledge", {"incident": incident.id})
        measure_route("POST", "/actions/snooze", {"incident": incident.id, "duration": "1h"})
        for action in ("mute", "unmute"):
            measure_route("POST", f"/actions/{action}", {"check": LOG, "pattern": LOG_PATTERN.id}, runs=1)
        measure_route("POST", "/actions/approve", {"offer": _get_offer_token(home, incident)}, runs=1)
        token = ensure_token(home, logins.CHANGES_TOKEN_FILE)
        measure_route("POST", "/api/changes", {"text": "Deployed"}, token=token)
        # Plain messages are limited to 20 a minute.
        token = ensure_token(home, logins.NOTIFY_TOKEN_FILE)
        measure_route("POST", "/api/notify", {"text": "Hello"}, token=token, runs=stopwatch.runs)
        for method, path in PING_ROUTES:
            measure_route(method, path, token=TOKEN)
        measure_route(
            "POST",
            "/alerts",
            token=ensure_token(home, logins.INTAKE_TOKEN_FILE),
            build_body=lambda: {"name": "job", "status": ("firing", "resolved")[next(indexes) % 2]},
        )


def _get_offer_token(home, incident):
    runtime = Runtime(home)
    with closing(runtime.store):
        return str(get_incident_actions(runtime, incident.id).offers[0].token)


def measure_mcp(instance, stopwatch):
    """Time every tool on stdio. Both transports call the same code, so HTTP has one row."""

    def connect_client(transport):
        client = stack.enter_context(portal.wrap_async_context_manager(Client(transport)))
        portal.call(client.list_tools)
        return client

    def measure_tool(client, name, arguments, suffix=""):
        def call_tool():
            if (result := portal.call(client.call_tool, name, arguments)).is_error:
                raise SystemExit(f"{label} failed: {result.content[0].text}")

        arguments_text = ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())
        label = f"`{name}({'id' if 'id' in arguments else arguments_text})`{suffix}"
        stopwatch.measure_if_selected(label, call_tool)

    with (
        _simulate_running_pulse(instance) as incident,
        start_blocking_portal() as portal,
        ExitStack() as stack,
    ):
        connect_stdio = partial(connect_client, build_stdio_transport(instance.home))
        client = stopwatch.measure_call("`pulse mcp`, until it lists its tools", connect_stdio, runs=1)
        for name, arguments in (*CALLS, *WRITE_CALLS):
            if "id" in arguments:  # the fresh home has no past incidents
                arguments = {"id": min(arguments["id"], incident.id)}
            measure_tool(client, name, arguments)
        stack.enter_context(serve_web(instance.home, instance.web_port))
        connect_http = partial(connect_client, open_http_transport(instance.home, instance.web_port))
        client = stopwatch.measure_call("`POST /mcp`, the first, which imports the SDK", connect_http, runs=1)
        measure_tool(client, "get_status", {}, " over HTTP")

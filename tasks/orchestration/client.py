"""Access to Prefect's API from any thread, independent of the host program's Prefect settings."""

import logging
import os
import traceback
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from urllib.parse import urlsplit
from urllib.request import getproxies

import httpx
from prefect import settings
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilterExpectedStartTime
from prefect.context import SettingsContext, SyncClientContext
from prefect.logging.handlers import PrefectConsoleHandler

from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception, truncate_text
from . import patches
from .environment import Endpoint

REQUEST_TIMEOUT_S = 10

_active_endpoint = ContextVar[Endpoint | None]("pulse-prefect", default=None)


@contextmanager
def use_endpoint(endpoint: Endpoint) -> Generator[None]:
    """Point this thread's flows, Blocks and clients at `endpoint`. It makes no request."""
    token = _active_endpoint.set(endpoint)
    try:
        with _build_settings_context(endpoint).model_copy():
            yield
    finally:
        _active_endpoint.reset(token)


def open_client() -> SyncPrefectClient:
    """Return a new client, which the caller closes. Call it inside `use_endpoint`."""
    # Passing httpx_settings keeps Prefect from returning the current flow run's client.
    return get_client(sync_client=True, httpx_settings={"timeout": REQUEST_TIMEOUT_S})


def get_run_client() -> SyncPrefectClient | None:
    """Return the current flow run's client, or None outside a flow run."""
    context = SyncClientContext.get()
    return context.client if context else None


def format_api_error(error: BaseException) -> str:
    """Return a one-line description of a failed Prefect API request, with secrets masked."""
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        if status == 401:
            return f"authentication failed (HTTP {status}); check PREFECT_API_AUTH_STRING"
        # A 403 may be a quota or a missing permission, which only the body distinguishes.
        body = " ".join(mask_secrets(error.response.text).split()) or error.response.reason_phrase
        return f"HTTP {status}: {truncate_text(body, 200)}"
    if isinstance(error, httpx.TimeoutException):
        return f"the request timed out after {REQUEST_TIMEOUT_S} s"
    return mask_secrets(format_exception(error))


def build_start_time_filter(timestamp: datetime) -> FlowRunFilterExpectedStartTime:
    return FlowRunFilterExpectedStartTime.model_validate({"before_": timestamp})


@cache
def _build_settings_context(endpoint: Endpoint) -> SettingsContext:
    """Build the settings once. `temporary_settings` would spend about 40 ms of CPU time on every poll."""
    _configure_process()
    if endpoint.is_local and getproxies().keys() & {"http", "all"}:
        # Prefect's clients obey the proxy variables, and a proxy must not receive the password.
        bypass_hosts = [getproxies().get("no", ""), urlsplit(endpoint.url).netloc]
        os.environ["no_proxy"] = ",".join(filter(None, bypass_hosts))
    values = {
        "API_URL": endpoint.url,
        "API_AUTH_STRING": endpoint.auth or None,
        "API_KEY": endpoint.key or None,
        "API_REQUEST_TIMEOUT": REQUEST_TIMEOUT_S,
        "CLIENT_MAX_RETRIES": 1,
        "CLIENT_SERVER_VERSION_CHECK_ENABLED": not endpoint.is_local,
        "SERVER_EPHEMERAL_ENABLED": False,
        "RESULTS_PERSIST_BY_DEFAULT": False,
        "LOGGING_TO_API_ENABLED": True,
        "LOGGING_LOG_PRINTS": False,  # it would replace `print` for every thread
        "FLOW_DEFAULT_RETRIES": 0,
        "TASK_DEFAULT_RETRIES": 0,
    }
    updates = {getattr(settings, f"PREFECT_{name}"): value for name, value in values.items()}
    return SettingsContext(
        profile=settings.Profile(name="pulse"),
        settings=settings.get_current_settings().copy_with_update(updates=updates),
    )


@cache
def _configure_process() -> None:
    """Route Pulse's events, mask its runs' logs, and keep Prefect's messages about them off the terminal."""
    patches.route_events(_get_local_api_url)
    for name in ("prefect.flows", "prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_mask_record)
    root_handlers = logging.getLogger().handlers
    console_handlers = [handler for handler in root_handlers if isinstance(handler, PrefectConsoleHandler)]
    for handler in (*console_handlers, *patches.get_internal_log_handlers()):
        handler.addFilter(_should_log_to_console)


def _get_local_api_url() -> str | None:
    endpoint = _active_endpoint.get()
    return endpoint.url if endpoint and endpoint.is_local else None


def _mask_record(record: logging.LogRecord) -> bool:
    if _active_endpoint.get():
        error = record.exc_info[1] if record.exc_info else None
        lines = [record.getMessage(), "".join(traceback.format_exception(error)) if error else ""]
        record.msg, record.args, record.exc_info = mask_secrets("\n".join(filter(None, lines))), None, None
    return True


def _should_log_to_console(record: logging.LogRecord) -> bool:
    return not _active_endpoint.get() or record.name.startswith("prefect_pulse")

"""Slack Socket Mode client.

The SDK's `SocketModeClient` is not used: it runs its own thread pool and swallows a listener's exceptions.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ....models.common.text import format_exception
from ....utils.threads import STOP_POLL_INTERVAL_S, run_in_thread, run_until_stopped
from ..base import TIMEOUT_S, DeliveryError, Json
from .api import SILENT_LOGGER, SlackResponseError, call_api

PING_INTERVAL_S, PING_TIMEOUT_S = 30, 15
MIN_STABLE_CONNECTION_S = 10
"""Losing a connection sooner raises an error, so that the caller backs off before it reconnects."""


def receive_envelopes(
    base_url: str, app_token: str, handle: Callable[[Json], None], stop: threading.Event
) -> None:
    """Pass each envelope to `handle` and then acknowledge it, until `stop` is set."""
    start_connecting = partial(run_in_thread, partial(_open_connection, base_url, app_token))
    next_connection: Future[ClientConnection] | None = start_connecting()
    try:
        while next_connection and (connection := run_until_stopped(stop, next_connection.result)):
            next_connection, opened_at = None, monotonic()
            try:
                while not stop.is_set():
                    if (envelope := _read_envelope(connection)) is None:
                        if next_connection and next_connection.done():
                            break
                    elif envelope.get("type") == "disconnect":
                        _raise_for_disconnect(envelope.get("reason"))
                        # Keep reading until the next connection is open: Slack never redelivers a press.
                        next_connection = next_connection or start_connecting()
                    elif "envelope_id" in envelope and not stop.is_set():
                        handle(envelope)
                        connection.send(json.dumps({"envelope_id": envelope["envelope_id"]}))
            except ConnectionClosed as error:
                if not next_connection and monotonic() - opened_at < MIN_STABLE_CONNECTION_S:
                    raise DeliveryError(f"the Slack WebSocket connection was lost: {error}") from None
                next_connection = next_connection or start_connecting()
            finally:
                connection.close()
    finally:
        if next_connection:
            next_connection.add_done_callback(lambda future: future.exception() or future.result().close())


def _open_connection(base_url: str, app_token: str) -> ClientConnection:
    try:
        return connect(
            call_api(base_url, app_token, "apps.connections.open")["url"],
            open_timeout=TIMEOUT_S,
            ping_interval=PING_INTERVAL_S,
            ping_timeout=PING_TIMEOUT_S,
            close_timeout=1,
            max_size=None,
            logger=SILENT_LOGGER,
            legacy=True,  # returns the open connection instead of a context manager
        )
    except SlackResponseError as error:
        if not error.permanent:
            raise
        hint = "app_token must start with xapp- and have the scope connections:write"
        raise DeliveryError(f"Slack returned {error.code}: {hint}", permanent=True) from None
    except (OSError, WebSocketException) as error:
        raise DeliveryError(f"failed to open the Slack WebSocket: {format_exception(error)}") from None


def _read_envelope(connection: ClientConnection) -> Json | None:
    """Return the next frame, `{}` if it is not a JSON object, or None after `STOP_POLL_INTERVAL_S`."""
    try:
        frame = connection.recv(STOP_POLL_INTERVAL_S)
    except TimeoutError:
        return None
    return json.loads(frame) if frame[:1] == "{" else {}


def _raise_for_disconnect(reason: object) -> None:
    if reason == "link_disabled":
        raise DeliveryError("Socket Mode is disabled in the Slack app's settings", permanent=True)
    if reason == "too_many_websockets":
        raise DeliveryError("the Slack app has too many connections: other programs use its tokens")

"""Pings an external dead man's switch while Pulse is healthy, so that it alerts when the pings stop."""

from collections.abc import Callable
from time import monotonic

lazy import httpx

from ...models.common.text import format_exception
from ...models.common.times import get_utc_now
from ...store import events
from ..runtime.context import Runtime

PING_INTERVAL_S = 60.0
_POLL_INTERVAL_S = 5.0


class Watchdog:
    def __init__(self, runtime: Runtime, get_health_error: Callable[[], str]) -> None:
        """`get_health_error` returns the monitor's current error, or an empty string."""
        self._runtime, self._get_health_error = runtime, get_health_error
        self._next_ping_at = 0.0
        self._last_error = ""

    def run_iteration(self) -> float:
        url = self._runtime.config.watchdog_url
        if url and monotonic() >= self._next_ping_at:
            self._next_ping_at = monotonic() + PING_INTERVAL_S
            error = self._get_health_error() or _send_ping(url.get_secret_value())
            if error != self._last_error:
                text = f"The watchdog was not pinged: {error}." if error else "Watchdog pings resumed."
                event_type = "watchdog.missed" if error else "watchdog.resumed"
                with self._runtime.store.write_transaction() as db:
                    events.add_event(db, event_type, "watchdog", text, get_utc_now())
                self._last_error = error
        return min(_POLL_INTERVAL_S, self._next_ping_at - monotonic()) if url else _POLL_INTERVAL_S


def _send_ping(url: str) -> str:
    try:
        response = httpx.get(url, timeout=10, follow_redirects=True)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return format_exception(error)
    return "" if response.is_success else f"HTTP {response.status_code}"

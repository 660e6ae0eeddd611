"""Serves the status page, and follows edits of `[web]`. No error here affects the checks."""

from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...models.common.token_files import ensure_token
from ...store import events
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from ...web.logins import (
    CHANGES_TOKEN_FILE,
    INTAKE_TOKEN_FILE,
    MCP_TOKEN_FILE,
    METRICS_TOKEN_FILE,
    NOTIFY_TOKEN_FILE,
    load_logins,
)
from ..pause_state import StoreDeploymentControl
lazy from ...utils.asgi_server import BackgroundServer
lazy from ...web.app import WebApplication

RETRY_INTERVAL_S = 5


class WebService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._server: BackgroundServer | None = None
        self._worker = PeriodicWorker("web", self._apply_settings, runtime.store, [events.TOPIC])
        self._reported_error = ""
        self.error = ""
        """Why the page is not served, or not at the configured address."""

    def start(self) -> None:
        self.error = self._sync_listener()
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()
        if self._server:
            self._server.close()

    def _sync_listener(self) -> str:
        """Listen on the configured address. Return the error if that fails, else ""."""
        runtime, settings = self._runtime, self._runtime.config.web
        if not settings.enabled:
            if self._server:
                self._server.close()
            return ""
        self._server = self._server or BackgroundServer(
            WebApplication(runtime, StoreDeploymentControl(runtime)).serve_asgi, "web"
        )
        if self._server.address == (settings.host, settings.port):
            return ""
        try:
            load_logins(runtime.home)
            ensure_token(runtime.home, METRICS_TOKEN_FILE)
            ensure_token(runtime.home, CHANGES_TOKEN_FILE)
            ensure_token(runtime.home, INTAKE_TOKEN_FILE)
            ensure_token(runtime.home, MCP_TOKEN_FILE)
            ensure_token(runtime.home, NOTIFY_TOKEN_FILE)
            self._server.listen_on(settings.host, settings.port)
        except PulseError as error:
            return str(error)
        except (OSError, ValueError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            return f"cannot listen on {settings.host} port {settings.port} ({cause}); change it under [web]"
        return ""

    def _apply_settings(self) -> float:
        previous_error = self._reported_error
        self.error = self._sync_listener()
        if self.error and self.error != previous_error:
            with self._runtime.store.write_transaction() as db:
                text = f"The status page is not served at {self._runtime.config.web.local_url}: {self.error}."
                events.add_event(db, "web.failed", "web", text, get_utc_now())
        self._reported_error = self.error
        return RETRY_INTERVAL_S

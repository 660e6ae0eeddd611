"""The interactive part of a sign-in."""

import hmac
import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from ...models.common.times import MINUTE, format_duration
from .errors import CollectorError

LOGIN_TIMEOUT = 15 * MINUTE

# Below WARNING, these libraries log authorization codes and tokens.
for _name in (
    "msal",
    "google.auth",
    "google.oauth2",
    "google_auth_oauthlib",
    "oauthlib",
    "requests_oauthlib",
):
    logging.getLogger(_name).setLevel(logging.WARNING)

QueryParams = dict[str, str]


@dataclass(frozen=True)
class LoginPrompt:
    print_text: Callable[[str], None]
    read_input: Callable[[str], str]
    read_secret: Callable[[str], str]
    open_browser: Callable[[str], object] | None = None
    """Opens a URL in a local browser. None if there is no browser."""
    device_code: bool = False

    def authorize_user(self, build_auth_url: Callable[[str], str]) -> QueryParams:
        """Send the user to the service's sign-in page, and return the redirect's query parameters.

        `build_auth_url` receives the redirect URI. The SDKs' own listeners do not support a browser on
        another machine, and in a container msal's listens on every interface.
        """
        with _RedirectServer() as listener:
            url = build_auth_url(f"http://localhost:{listener.server_port}")
            listener.state = _parse_query(url)["state"]
            read_redirect = self._wait_for_redirect if self.open_browser else self._read_pasted_redirect
            params = read_redirect(listener, url)
        if "error" in params:
            raise CollectorError(f"sign-in was refused: {params.get('error_description') or params['error']}")
        return params

    def _wait_for_redirect(self, listener: _RedirectServer, url: str) -> QueryParams:
        self.print_text(f"Sign in with your browser. If it does not open, go to:\n\n{url}\n")
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        # Some browsers return only when they are closed.
        threading.Thread(target=self.open_browser, args=(url,), daemon=True).start()
        try:
            return listener.redirects.get(timeout=LOGIN_TIMEOUT.total_seconds())
        except queue.Empty:
            raise CollectorError(f"sign-in timed out after {format_duration(LOGIN_TIMEOUT)}") from None
        finally:
            listener.shutdown()

    def _read_pasted_redirect(self, listener: _RedirectServer, url: str) -> QueryParams:
        listener.server_close()
        self.print_text(f"Open this in a browser on any machine, and sign in:\n\n{url}\n")
        self.print_text("The browser is redirected to a localhost page that does not load. Copy its URL.")
        params = _parse_query(self.read_input("Paste the URL: "))
        if not listener.is_valid_redirect(params):
            raise CollectorError("that is not the redirect URL of this sign-in; start again")
        return params


class _RedirectServer(ThreadingHTTPServer):
    state = ""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _RedirectHandler)
        self.redirects = queue.SimpleQueue[QueryParams]()

    def is_valid_redirect(self, params: QueryParams) -> bool:
        state = params.get("state", "").encode(errors="replace")
        return hmac.compare_digest(state, self.state.encode()) and ("code" in params or "error" in params)


class _RedirectHandler(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        assert isinstance(self.server, _RedirectServer)
        if not self.server.is_valid_redirect(params := _parse_query(self.path)):
            self.send_error(404)
            return
        self.server.redirects.put(params)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"You can close this page and go back to Pulse.")

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: the request line contains the authorization code."""


def _parse_query(url: str) -> QueryParams:
    try:
        return dict(parse_qsl(urlsplit(url.strip().strip("'\"<>")).query))
    except ValueError:
        return {}

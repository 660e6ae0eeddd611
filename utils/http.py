"""HTTP requests with a total timeout and a limit on the response size."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import httpx
lazy import httpx2
lazy from w3lib.encoding import html_to_unicode, resolve_encoding

from .threads import run_in_thread

MAX_REDIRECTS = 10
_HEADERS = {"User-Agent": "Pulse", "Accept": "*/*", "Accept-Encoding": "identity", "Connection": "close"}
_CONTENT_CODINGS = {"", "identity", "gzip", "deflate", "br", "zstd"}
# Media types whose body does not end if it has no Content-Length.
_STREAM_TYPES = (
    "text/event-stream",
    "multipart/x-mixed-replace",
    "application/x-ndjson",
    "application/stream+json",
    "application/json-seq",
    "application/ogg",
    "audio/",
    "video/",
)


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    charset: str | None
    """The charset that the Content-Type header declares."""
    body: bytes
    is_truncated: bool

    @property
    def text(self) -> str:
        """The body, decoded as a browser does: by its BOM, the header or `<meta>`."""
        content_type = self.headers.get("content-type", "")
        if "json" in content_type and not self.charset:  # RFC 8259; a `<meta>` in it is only a string
            content_type = "application/json; charset=utf-8"
        return html_to_unicode(content_type, self.body)[1]

    @property
    def unsupported_encoding(self) -> str | None:
        """The declared content coding or charset that `text` could not apply, if any."""
        codings = self.headers.get_list("content-encoding", split_commas=True)
        charsets = [self.charset] if self.charset and not resolve_encoding(self.charset) else []
        return next(iter([name for name in codings if name.lower() not in _CONTENT_CODINGS] + charsets), None)


def create_client(
    context: ssl.SSLContext, proxy: str | None = None, unix_socket: str | None = None
) -> httpx.Client:
    """Return a client for one `fetch_url` call. It keeps no idle connection, and ignores `HTTP_PROXY`.

    A shared client would share its cookies, and multiplex concurrent requests on one HTTP/2 connection.
    """
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    transport = httpx.HTTPTransport(context, http2=True, proxy=proxy, uds=unix_socket, limits=limits)
    return httpx.Client(transport=transport, trust_env=False)


def fetch_url(
    client: httpx.Client,
    url: httpx.URL | str,
    timeout_s: float,
    max_bytes: int,
    *,
    method: str = "GET",
    headers: dict[str, str] | None = None,
    body: str | None = None,
    follow_redirects: bool = False,
    read_streams: bool = True,
) -> HttpResponse:
    """Send a request, with `headers` only to the origin of `url`. Raise `TimeoutError` or `HTTPError`.

    If `read_streams` is false, the body of an endless stream, such as server-sent events, is not read.
    """
    tracker = _SocketTracker()
    extensions = {"timeout": httpx.Timeout(timeout_s).as_dict(), "trace": tracker.on_trace_event}
    custom_headers = httpx.Headers(headers, encoding="utf-8")
    first_request = httpx.Request(method, url, headers=_HEADERS, content=body, extensions=extensions)

    def send_request() -> HttpResponse:
        request = first_request
        for _ in range(MAX_REDIRECTS + 1):
            session_cookies = request.headers.get("cookie")  # set by an earlier redirect
            for name in custom_headers:
                if name != "host":
                    request.headers.pop(name, None)
            if _is_same_site(first_request.url, request.url):
                request.headers.update(custom_headers)
            if session_cookies and "cookie" in custom_headers:
                cookies = filter(None, [session_cookies, request.headers.get("cookie")])
                request.headers["cookie"] = "; ".join(cookies)
            with closing(client.send(request, stream=True)) as response:
                if not follow_redirects or response.next_request is None:
                    return _read_response(response, max_bytes, read_streams)
                request = response.next_request
        raise httpx.TooManyRedirects(f"more than {MAX_REDIRECTS} redirects")

    with closing(tracker):
        return run_in_thread(send_request).result(timeout_s)


def _is_same_site(origin: httpx.URL, target: httpx.URL) -> bool:
    is_upgrade = (origin.scheme, target.scheme, origin.port, target.port) == ("http", "https", None, None)
    is_same_port = (origin.scheme, origin.port) == (target.scheme, target.port)
    return origin.host == target.host and (is_upgrade or is_same_port)


def _read_response(response: httpx.Response, max_bytes: int, read_streams: bool) -> HttpResponse:
    headers = response.headers
    is_stream = "content-length" not in headers and headers.get("content-type", "").lower().startswith(
        _STREAM_TYPES
    )
    body, is_truncated = (b"", True) if is_stream and not read_streams else read_body(response, max_bytes)
    return HttpResponse(response.status_code, headers, response.charset_encoding, body, is_truncated)


def read_body(
    response: httpx.Response, max_bytes: int, on_chunk: Callable[[], object] | None = None
) -> tuple[bytes, bool]:
    """Return the body's first `max_bytes`, and whether there are more. `on_chunk` raises to abort."""
    body = bytearray()
    for chunk in _iter_decompressed(response):
        if on_chunk:
            on_chunk()
        body += chunk[: max_bytes + 1 - len(body)]
        if len(body) > max_bytes:
            break
    return bytes(body[:max_bytes]), len(body) > max_bytes


def _iter_decompressed(response: httpx.Response) -> Iterator[bytes]:
    """Decompress with httpx2, which bounds each chunk. httpx expands a chunk without any limit."""
    if "content-encoding" not in response.headers:
        yield from response.iter_bytes()
        return
    try:
        yield from httpx2.Response(
            200, headers=response.headers.raw, content=response.iter_raw()
        ).iter_bytes()
    except httpx2.DecodingError as error:
        raise httpx.DecodingError(str(error)) from error


class _SocketTracker:
    """Tracks a request's sockets to abort it. httpx's timeout is per read, which a slow sender evades."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def on_trace_event(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "connect_unix_socket.complete")):
            with self._lock:
                # Duplicated, because the TLS handshake detaches the original socket.
                self._sockets.append(details["return_value"].get_extra_info("socket").dup())
            if self._is_closed:
                self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._sockets:
                with self._sockets.pop() as connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

"""The collectors' HTTP client: time and size limits, and the mapping of failures to collector errors."""

import json
import logging
import ssl
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

lazy import certifi
lazy import httpx

from ...models.common.text import format_exception
from ...models.common.times import parse_retry_after
from ...utils.tls import create_ssl_context
from .base import CollectorContext
from .errors import CollectorError, SignInExpiredError, TransientError
lazy from ...utils.http import read_body

MAX_RESPONSE_BYTES = 20_000_000
CONNECT_TIMEOUT_S = 10

_is_requesting = ContextVar("is_requesting", default=False)

# httpx logs every URL, and a feed's URL and its redirect targets are secrets.
logging.getLogger("httpx").addFilter(lambda _: not _is_requesting.get())


@dataclass(frozen=True)
class CollectorResponse:
    service: str
    status: int
    headers: Mapping[str, str]
    """Header names are case-insensitive."""
    body: bytes

    def parse_json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError, RecursionError:
            raise TransientError(f"{self.service} returned HTTP {self.status} without valid JSON") from None

    def to_error(self, detail: str = "", *, login_hint: str = "check the credentials") -> CollectorError:
        """Map the status to an error. `detail` is the service's own message."""
        reason = f"{self.service} returned HTTP {self.status}{f': {detail}' if detail else ''}"
        if self.status == 401:
            return SignInExpiredError(f"{reason}; {login_hint}")
        if self.status in (408, 425, 429) or self.status >= 500:
            return TransientError(reason, parse_retry_after(self.headers.get("retry-after", "")))
        return CollectorError(reason)


class CollectorHttpClient:
    """A context manager for the connections of one run. Its errors name the service, never the URL."""

    def __init__(
        self,
        service: str,
        context: CollectorContext,
        build_error: Callable[[CollectorResponse], CollectorError],
        **options: Any,
    ) -> None:
        """`build_error` builds the error for a non-2xx response. `options` go to `httpx.Client`."""
        self._service, self._context, self._build_error = service, context, build_error
        self._client = httpx.Client(**options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def send_request(self, method: str, url: str, **request: Any) -> CollectorResponse:
        """Return a 2xx response or raise `CollectorError`. `request` holds httpx arguments."""
        remaining_s = self._context.seconds_left()
        timeout = httpx.Timeout(remaining_s, connect=min(remaining_s, CONNECT_TIMEOUT_S))
        reset_token = _is_requesting.set(True)
        try:
            with self._client.stream(method, url, timeout=timeout, **request) as response:
                body = self._read_body(response)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError) as error:
            raise CollectorError(f"invalid request to {self._service}: {type(error).__name__}") from None
        except httpx.TooManyRedirects:
            raise CollectorError(f"{self._service} returned too many redirects") from None
        except httpx.HTTPError as error:
            self._context.seconds_left()
            raise build_connection_error(self._service, error) from None
        finally:
            _is_requesting.reset(reset_token)
        result = CollectorResponse(self._service, response.status_code, response.headers, body)
        if not response.is_success:
            raise self._build_error(result)
        return result

    def _read_body(self, response: httpx.Response) -> bytes:
        body, is_truncated = read_body(response, MAX_RESPONSE_BYTES, self._context.seconds_left)
        if is_truncated:
            limit = f"{MAX_RESPONSE_BYTES / 1e6:g} MB"
            raise CollectorError(f"{self._service} sent more than the limit of {limit}")
        return body


def create_client_ssl_context(ca_file: str | None, context: CollectorContext) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or the system and certifi CAs if `ca_file` is None."""
    if ca_file is None:
        ssl_context = create_ssl_context()
        ssl_context.load_verify_locations(certifi.where())  # some builds, as on macOS, have no CAs
        return ssl_context
    try:
        return create_ssl_context(context.home.resolve_path(ca_file))
    except OSError as error:
        raise CollectorError(f"failed to load ca_file={ca_file!r}: {error.strerror}") from None


def build_connection_error(service: str, error: BaseException) -> CollectorError:
    """Return a transient error, or a permanent one if certificate verification failed."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return CollectorError(f"the certificate of {service} is not trusted: {cause.verify_message}")
    return TransientError(f"{service} is unreachable: {format_exception(error)}")

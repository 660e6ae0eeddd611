"""The base class of the checks that read their data from an HTTP server."""

import time

import httpx

from ...models.checks.readings import Status
from ...models.common.quantities import format_size
from ...models.relations import Resource
from ...utils.http import HttpResponse, fetch_url
from .base import Check, ProbeContext
from .failures import CheckFailure, format_excerpt
from .http_requests import REQUEST_ERRORS, HttpEndpoint, build_headers, get_url_resource
from .network import build_connection_failure, get_remaining_seconds

MAX_RESPONSE_BYTES = 50_000_000


class SourceError(Exception):
    """The server returned no usable data."""

    def __init__(self, status: Status, text: str, cause: str) -> None:
        super().__init__(text)
        self.failure = CheckFailure(status, text, cause)


class HttpSourceCheck(HttpEndpoint, Check):
    @property
    def address(self) -> str:
        return httpx.URL(self.url).netloc.decode()

    def list_resources(self) -> list[Resource]:
        return [get_url_resource(httpx.URL(self.url))]

    def compute_deadline(self) -> float:
        return time.monotonic() + 0.9 * self.timeout.total_seconds()

    def send_request(
        self,
        probe: ProbeContext,
        url: httpx.URL,
        deadline: float,
        headers: dict[str, str],
        body: str | None = None,
    ) -> HttpResponse:
        """Send a GET, or a POST of `body`. Raise `SourceError` unless a complete response arrives."""
        client = self.create_client(probe.home)
        try:
            response = fetch_url(
                client,
                url.copy_with(userinfo=b""),
                get_remaining_seconds(deadline),
                MAX_RESPONSE_BYTES,
                method="GET" if body is None else "POST",
                headers=build_headers(url, self.headers, **headers),
                body=body,
                follow_redirects=body is None,
            )
        except REQUEST_ERRORS as error:
            raise SourceError(*build_connection_failure(self.address, error, self.timeout)[:3]) from None
        if response.is_truncated:
            text = f"{self.address}: the response exceeds {format_size(MAX_RESPONSE_BYTES)}"
            raise SourceError(Status.UNKNOWN, text, "response too large")
        return response

    def require_success(self, response: HttpResponse) -> None:
        """Raise `SourceError`: critical for a server error, and `unknown` for a request that is refused."""
        if not 200 <= response.status < 300:
            cause = f"status {response.status}"
            hint = {401: "check the credentials", 403: "check the credentials", 404: "check `url`"}.get(
                response.status
            )
            excerpt = format_excerpt(response.body[:10_000].decode(errors="replace"))
            text = (
                f"{self.address}: {cause}"
                + (f"; {hint}" if hint else "")
                + (f"\n{excerpt}" if excerpt else "")
            )
            raise SourceError(Status.CRITICAL if response.status >= 500 else Status.UNKNOWN, text, cause)

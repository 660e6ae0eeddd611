"""A client for JSON APIs with token authentication: allowed origins, token refresh and pagination."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self, cast
from urllib.parse import urlsplit

from pydantic import AfterValidator
lazy import httpx

from ...models.briefing.items import BriefingItem
from ...models.common.masking import MASK
from ...models.common.text import format_count
from .base import CollectorContext
from .errors import CollectorError, SignInExpiredError, TransientError
from .http_client import CollectorHttpClient, CollectorResponse

MAX_PAGES = 1000

Json = dict[str, Any]


def _validate_url(url: str, *, allow_loopback: bool) -> str:
    parts = urlsplit(url.strip())
    is_loopback = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not (parts.hostname and (parts.scheme == "https" or (allow_loopback and is_loopback))):
        raise ValueError("the URL must start with https://, because it receives a token")
    return parts.geturl().rstrip("/")


SecureUrl = Annotated[str, AfterValidator(partial(_validate_url, allow_loopback=True))]
HttpsUrl = Annotated[str, AfterValidator(partial(_validate_url, allow_loopback=False))]
"""For sign-in URLs: the SDKs accept only HTTPS."""


class HttpStatusError(CollectorError):
    """A non-2xx response that has not been mapped to a specific error yet."""

    def __init__(self, response: CollectorResponse) -> None:
        super().__init__(str(response.to_error()))
        self.response = response


def send_request(
    client: CollectorHttpClient, method: str, url: str, secret: str, **request: Any
) -> CollectorResponse:
    """Return the response for any status, with `secret` masked. `client` must raise `HttpStatusError`."""
    try:
        return client.send_request(method, url, **request)
    except HttpStatusError as error:
        body = error.response.body
        return replace(error.response, body=body.replace(secret.encode(), MASK.encode()) if secret else body)


def parse_error_body(response: CollectorResponse) -> Json:
    """Return the JSON body of an error response, or {} if it is not JSON, such as a proxy's page."""
    try:
        return _parse_json_object(response)
    except TransientError:
        return {}


class JsonApiClient:
    """A context manager for the connections of one run. Redirects are not followed."""

    def __init__(
        self,
        service: str,
        context: CollectorContext,
        base_urls: Iterable[str],
        fetch_token: Callable[[bool], str],
        build_error: Callable[[CollectorResponse], CollectorError],
        *,
        scheme: str = "Bearer ",
        headers: Mapping[str, str] = {},
    ) -> None:
        """`fetch_token` receives True if the last token was rejected. Only `base_urls` get the token."""
        self._service, self._origins = service, {_parse_origin(url) for url in base_urls}
        self._fetch_token, self._build_error, self._scheme = fetch_token, build_error, scheme
        self._token, self._refresh_lock = fetch_token(False), threading.Lock()
        self._client = CollectorHttpClient(service, context, build_error=HttpStatusError, headers=headers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.__exit__()

    def get(self, url: str, params: Json | None = None) -> Json:
        """Return the JSON object at `url`. Thread-safe."""
        if _parse_origin(url) not in self._origins:
            raise CollectorError(f"{self._service} sent a link to another host, which was not followed")
        response = self._send_get(url, params, token := self._token)
        if response.status == 401 and isinstance(self._build_error(response), SignInExpiredError):
            with self._refresh_lock:
                if self._token == token:
                    self._token = self._fetch_token(True)
            if self._token != token:
                response = self._send_get(url, params, self._token)
        if response.status >= 300:
            raise self._build_error(response)
        return _parse_json_object(response)

    def iter_rows[Cursor](
        self, first_cursor: Cursor, fetch_page: Callable[[Cursor], tuple[object, Cursor | None]]
    ) -> Iterator[Json]:
        """Yield the rows of all pages. `fetch_page` returns a page's rows and the next cursor or None."""
        seen_cursors: set[Cursor] = set()
        cursor: Cursor | None = first_cursor
        while cursor is not None:
            if cursor in seen_cursors:
                raise TransientError(f"{self._service} returned a pagination loop")
            if len(seen_cursors) == MAX_PAGES:
                raise CollectorError(f"{self._service} has more than the limit of {MAX_PAGES:,} pages")
            seen_cursors.add(cursor)
            rows, cursor = fetch_page(cursor)
            if not isinstance(rows, list):
                raise TransientError(f"{self._service} returned a page without a result list")
            yield from cast(list[Json], rows)

    def _send_get(self, url: str, params: Json | None, token: str) -> CollectorResponse:
        headers = {"Authorization": f"{self._scheme}{token}"}
        return send_request(self._client, "GET", url, token, params=params, headers=headers)


def convert_rows(
    rows: Iterable[Json], to_item: Callable[[Json], BriefingItem | None], noun: str
) -> Iterator[BriefingItem | str]:
    """Yield an item for each row. Malformed rows are skipped and counted in a warning."""
    invalid_count = 0
    for row in rows:
        try:
            item = to_item(row)
        except LookupError, TypeError, ValueError, AttributeError, OverflowError:
            invalid_count += 1
            continue
        if item:
            yield item
    if invalid_count:
        yield f"{format_count(invalid_count, noun)} could not be read."


def get_text(row: object, *path: str) -> str:
    """Return the string at `path`, or an empty string if any key is null or missing."""
    for key in path:
        row = cast(Json, row).get(key) if isinstance(row, dict) else None
    return row if isinstance(row, str) else ""


def _parse_json_object(response: CollectorResponse) -> Json:
    if not isinstance(body := response.parse_json(), dict):
        raise TransientError(f"{response.service} returned HTTP {response.status} without a JSON object")
    return cast(Json, body)


def _parse_origin(url: str) -> tuple[str, str, int | None] | None:
    try:
        parts = httpx.URL(url)  # the same parser that selects the host to connect to
    except httpx.InvalidURL:
        return None
    return parts.scheme, parts.host, parts.port

"""A calendar in the iCalendar format, from a feed or a file."""

import re
from collections.abc import Iterator
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, model_validator
lazy from w3lib.encoding import http_content_type_encoding, read_bom

from ...models.briefing.items import BriefingItem
from ...models.common.base import coerce_to_list
from ...models.common.masking import register_secret
from ...models.common.paths import is_file
from .base import Collector, CollectorContext
from .errors import CollectorError
from .http_client import MAX_RESPONSE_BYTES, CollectorHttpClient, CollectorResponse, create_client_ssl_context
lazy from .ics_events import parse_events


class IcsCollector(Collector):
    """The events of a calendar feed or an .ics file."""

    _block_type_name = "Pulse ICS Collector"

    url: SecretStr | None = None
    """The feed's https://, http:// or webcal:// URL. It is a secret, as it grants read access."""
    path: str | None = None
    """The path of an .ics file, instead of `url`."""
    username: str | None = None
    """The username for basic authentication."""
    password: SecretStr | None = None
    """The password for basic authentication."""
    ca_file: str | None = None
    """The certificate of a private CA, or the server's own if it is self-signed."""
    days: int = Field(default=1, ge=1, le=31)
    """The number of days to read, starting today."""
    me: Annotated[list[str], BeforeValidator(coerce_to_list)] = []
    """Your mail addresses. Events that you declined are omitted."""
    private: bool = True

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if bool(self.url) == bool(self.path):
            raise ValueError("set exactly one of url and path")
        if self.url and not re.match(r"https?://[^/\s]", self._get_feed_url()):
            raise ValueError("url must start with https://, http:// or webcal://; use path for a file")
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password must be set together")
        return self

    def run_preflight(self, context: CollectorContext) -> None:
        if self.path and not is_file(file := context.home.resolve_path(self.path)):
            raise CollectorError(f"there is no file {file}")

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        data = self._read_file(self.path, context) if self.path else self._download_feed(context)
        return parse_events(data, context, self.days, self.me)

    def _get_feed_url(self) -> str:
        raw_url = self.url.get_secret_value().strip() if self.url else ""
        scheme, _, rest = raw_url.partition("://")
        return f"{'https' if scheme.lower() in ('webcal', 'webcals') else scheme.lower()}://{rest}"

    def _read_file(self, path: str, context: CollectorContext) -> bytes:
        file = context.home.resolve_path(path)
        if file.stat().st_size > MAX_RESPONSE_BYTES:
            raise CollectorError(f"{file} is larger than the limit of {MAX_RESPONSE_BYTES / 1e6:g} MB")
        return _transcode_to_utf8(file.read_bytes())

    def _download_feed(self, context: CollectorContext) -> bytes:
        register_secret(url := self._get_feed_url())
        with CollectorHttpClient(
            f"the calendar at {urlsplit(url).hostname}",
            context,
            build_error=_build_feed_error,
            auth=None if self.password is None else (self.username, self.password.get_secret_value()),
            verify=create_client_ssl_context(self.ca_file, context),
            follow_redirects=True,
        ) as client:
            response = client.send_request("GET", url)
        return _transcode_to_utf8(response.body, response.headers.get("content-type"))


def _transcode_to_utf8(data: bytes, content_type: str | None = None) -> bytes:
    """Apply a declared encoding. UTF-8 is not decoded here, because a line fold can split a character."""
    encoding = read_bom(data)[0] or http_content_type_encoding(content_type) or "utf-8"
    return data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()


def _build_feed_error(response: CollectorResponse) -> CollectorError:
    hint = "the URL may be wrong or revoked" if response.status in (403, 404, 410) else ""
    return response.to_error(hint, login_hint="check the username and password")

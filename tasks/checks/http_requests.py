"""The settings of HTTP requests, which checks and the LLM's tools share."""

import re
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import httpx
from pydantic import AfterValidator, Field, SecretStr

from ...models.common.base import ConfigSection
from ...models.common.home import Home
from ...models.common.masking import is_secret_header, register_secret
from ...models.relations import Resource
from ...utils.http import create_client
from .network import is_host_name
from .tls_contexts import ClientCertificate, get_tls_context

REQUEST_ERRORS = (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError)
"""What `fetch_url` raises for a request that fails."""


def _parse_url(raw_url: str) -> str:
    try:
        url = httpx.URL(raw_url.strip())
    except httpx.InvalidURL:
        raise ValueError("this is not a URL; a / # ? or @ in a password must be percent-encoded") from None
    register_secret(url.password)
    if url.scheme not in ("http", "https"):
        raise ValueError("a URL starts with http:// or https://")
    if not is_host_name(url.host) or "%" in url.host or not 0 < (url.port or 80) < 65536:
        raise ValueError("this URL has no valid host and port")
    return str(url)


def _validate_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, secret in headers.items():
        value = secret.get_secret_value().strip()
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not value.isprintable():
            raise ValueError(f"{name!r} is not a valid header: expected a one-word name and a one-line value")
        if is_secret_header(name, value):
            register_secret(value)
            register_secret(value.rpartition(" ")[2])  # the token of "Bearer TOKEN"
    return headers


Url = Annotated[str, AfterValidator(_parse_url)]
Headers = Annotated[dict[str, SecretStr], AfterValidator(_validate_headers)]


class HttpEndpoint(ConfigSection):
    """A URL, and how to connect to it."""

    url: Url = Field(repr=False)
    """A `user:password@` in it is sent as basic authentication."""
    headers: Headers = {}
    """Request headers. Their values are masked, and are never sent to another origin."""
    verify: bool = True
    """Whether to verify the server's certificate."""
    ca_file: Path | None = None
    """A PEM file of CA certificates to trust instead of the defaults."""
    proxy: Url | None = Field(None, repr=False)
    """The proxy URL. Proxy environment variables are ignored."""

    def create_client(self, home: Home, client_certificate: ClientCertificate | None = None) -> httpx.Client:
        ca_file = self.ca_file and home.resolve_path(self.ca_file)
        context = get_tls_context(self.verify, ca_file, client_certificate=client_certificate)
        return create_client(context, self.proxy)


def encode_basic_auth(credentials: str) -> str:
    """Return the Authorization header for `user:password`."""
    token = b64encode(credentials.encode()).decode()
    register_secret(token)
    return f"Basic {token}"


def build_headers(url: httpx.URL, headers: Mapping[str, SecretStr], /, **defaults: str) -> dict[str, str]:
    """Return `headers` by lowercase name. They override `defaults`, and both the credentials in `url`."""
    values = defaults | {name.lower(): value.get_secret_value().strip() for name, value in headers.items()}
    if url.userinfo:
        values.setdefault("authorization", encode_basic_auth(f"{url.username}:{url.password}"))
    return values


def get_url_resource(url: httpx.URL) -> Resource:
    return Resource.from_address(url.host, url.port or (443 if url.scheme == "https" else 80))

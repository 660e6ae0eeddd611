"""The `[web]` table."""

from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, Field, StringConstraints

from .checks.ping_tokens import PingToken
from .common.base import ConfigSection

_WILDCARD_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _validate_public_url(url: str | None) -> str | None:
    if url is None:
        return None
    parts = urlsplit(url.strip())
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or parts.query
        or parts.fragment
        or "@" in url
    ):
        raise ValueError("expected a URL like https://pulse.example.org, without a login or a query")
    return parts.geturl().rstrip("/")


class WebSettings(ConfigSection):
    enabled: bool = True
    """Whether `pulse up` serves the status page."""
    host: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = "127.0.0.1"
    """The address to listen on. `0.0.0.0` allows other machines."""
    port: Annotated[int, Field(ge=1, le=65535)] = 4280
    """The port to listen on."""
    public_url: Annotated[str | None, AfterValidator(_validate_public_url)] = None
    """The page's external URL, such as a proxy's. If set, notifications link to their incident."""
    ping_key: PingToken | dict[Literal["env"], str] | None = None
    """The secret in `/ping/PING_KEY/SLUG`, which reaches each ping check that has a `slug`."""

    @property
    def local_url(self) -> str:
        host = _WILDCARD_HOSTS.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def url(self) -> str:
        return self.public_url or self.local_url

    def get_incident_url(self, incident_id: int) -> str:
        return self.url + get_incident_path(incident_id)


def get_check_path(name: str) -> str:
    """Browsers resolve the segments `.` and `..`, so these get a trailing space, which no name can have."""
    return f"/checks/{quote(f'{name} ' if name in ('.', '..') else name, safe='')}"


def get_incident_path(incident_id: int) -> str:
    return f"/incidents/{incident_id}"

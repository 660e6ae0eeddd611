"""The Prefect endpoint, and the environment to set before Prefect is imported. It does not import Prefect."""

import os
import secrets
import sys
import warnings
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.masking import mask_secrets, register_secret
from ...models.config.settings import Config

LOOPBACK = "127.0.0.1"
LOGIN_FILE = "prefect-login"
TAG = "prefect-pulse"
"""Marks the deployments and runs that Pulse may change or delete."""


def build_isolated_settings(home: Home) -> dict[str, str]:
    """Return the settings that keep Prefect's files in `home` and disable its telemetry."""
    return {
        "PREFECT_HOME": str(home.prefect),
        "PREFECT_PROFILES_PATH": str(home.prefect / "profiles.toml"),
        "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
        "DO_NOT_TRACK": "1",
    }


def prepare_environment(home: Home) -> None:
    """Isolate Prefect in `home`. A program that has already imported Prefect keeps its own settings."""
    if "prefect" not in sys.modules:
        os.environ.pop("PREFECT_PROFILE", None)  # it names one of the user's own profiles
        os.environ.update(build_isolated_settings(home))
        # Code that stores a file there creates the home first.
        warnings.filterwarnings("ignore", "Failed to create the Prefect home directory")


@dataclass(frozen=True)
class Endpoint:
    """The URL and credentials of a Prefect API."""

    url: str
    auth: str = field(default="", repr=False)
    """`user:password`."""
    key: str = field(default="", repr=False)
    is_local: bool = False
    """Whether Pulse runs this server itself."""

    @classmethod
    def from_environment(cls, home: Home, config: Config) -> Endpoint:
        url, auth, key = (
            os.environ.get(f"PREFECT_API_{name}", "").strip() for name in ("URL", "AUTH_STRING", "KEY")
        )
        # After `eval "$(pulse env)"` the variables name Pulse's own server, which it still has to start.
        if not url or (auth and is_own_login(home, auth)):
            return cls.from_local_port(home, config.server.port)
        if not url.lower().startswith(("http://", "https://")):
            raise PulseError(f"invalid PREFECT_API_URL {mask_secrets(url)!r}; use http://HOST:PORT/api")
        for secret in (auth, key):
            register_secret(secret)
        return cls(url.rstrip("/"), auth, key)

    @classmethod
    def from_local_port(cls, home: Home, port: int) -> Endpoint:
        return cls(f"http://{LOOPBACK}:{port}/api", _load_credentials(home), is_local=True)

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or 0

    @property
    def ui_url(self) -> str:
        return mask_secrets(self.url.removesuffix("/api"))

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that point Prefect's own tools at this endpoint."""
        values = {"URL": self.url, "AUTH_STRING": self.auth, "KEY": self.key}
        return {f"PREFECT_API_{name}": value for name, value in values.items() if value}


def is_own_login(home: Home, credentials: str) -> bool:
    """Return whether `credentials` are the `user:password` of the server that Pulse runs for `home`."""
    return (home.path / LOGIN_FILE).exists() and credentials == _load_credentials(home)


def _load_credentials(home: Home) -> str:
    """Return the local server's `user:password`, which is generated on first use."""
    file = home.path / LOGIN_FILE
    credentials = home.ensure_secret(LOGIN_FILE, f"pulse:{secrets.token_hex(16)}")
    password = credentials.partition(":")[2]
    if not (password and credentials.isascii() and credentials.isprintable()):
        raise PulseError(f"{file} must hold one line of ASCII, user:password; delete it to get a new one")
    register_secret(password)
    return credentials

"""The schema of `agent-registry.json`: this hub's identity and its peers, in agent-pulse's format."""

import re
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self, cast
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, SecretStr, model_validator
from pydantic.alias_generators import to_camel

from ..common.addresses import is_loopback
from ..common.base import Model, coerce_to_list
from ..common.config_errors import format_suggestion
from ..common.masking import register_secret
from ..common.times import DAY, Duration
from .envelope import BROADCAST_ADDRESS
from .validation_errors import find_typo

LOOPBACK = "127.0.0.1"
PEER_PORT, API_PORT, GATEWAY_PORT = 18800, 18801, 18789
MAX_NAME_LENGTH = 100


def _validate_name(text: str) -> str:
    if text != BROADCAST_ADDRESS and len(text) <= MAX_NAME_LENGTH and text.isprintable() and text.strip():
        return text
    raise ValueError(f"a name must be 1 to {MAX_NAME_LENGTH} printable characters, not {BROADCAST_ADDRESS!r}")


def _validate_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value()
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("a token must be non-empty printable ASCII without leading or trailing spaces")
    register_secret(text)
    return token


def _validate_host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    try:
        ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[\w.-]{1,253}", host):
            raise ValueError(f"{text!r} is not an address or a host name; set the port in `port`") from None
    return host


def _build_url_validator(*schemes: str) -> AfterValidator:
    def validate_url(text: str) -> str:
        parts = urlsplit(text := text.strip())
        if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
            raise ValueError(f"expected {schemes[0]}://HOST:PORT or {schemes[1]}://HOST:PORT")
        return parts.scheme + text[len(parts.scheme) :]

    return AfterValidator(validate_url)


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("this should be a number from 1 to 65535")
    return value


Name = Annotated[str, AfterValidator(_validate_name)]
Token = Annotated[SecretStr, AfterValidator(_validate_token)]
Host = Annotated[str, AfterValidator(_validate_host)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_reject_bool)]


class _RegistrySection(Model):
    """Other programs store their own keys in the registry, so only a near miss of a known key is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="allow", use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_misspelled_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        entry = cast(dict[str, Any], data)
        if typo_error := find_typo(entry, [to_camel(name) for name in cls.model_fields]):
            raise ValueError(typo_error)
        return {key: value for key, value in entry.items() if value is not None}


class PeerSettings(_RegistrySection):
    token: Token
    """The secret shared by this pair of hubs."""
    ip: Host | None = None
    host: Host | None = None
    port: Port = PEER_PORT
    url: Annotated[str, _build_url_validator("ws", "wss")] | None = None
    """Replaces `ip` and `port`. `wss://` connects with TLS."""
    hook_url: Annotated[str, _build_url_validator("http", "https")] | None = None
    """The HTTP fallback URL, used while no WebSocket is open. Default: the peer's gateway."""
    ca: Path | None = None
    """The CA certificate for verifying this peer. Default: `tls.ca`, or the system CAs."""
    may_ask: bool = False
    """Whether the LLM answers this peer's `request` messages."""

    @property
    def hostname(self) -> str | None:
        """None for a peer without an address, which can only connect inbound."""
        return urlsplit(self.url).hostname if self.url else self.ip or self.host

    @property
    def socket_url(self) -> str | None:
        return self.url or self._build_url("ws", self.port)

    @property
    def is_remote(self) -> bool:
        return bool(self.hostname) and not is_loopback(self.hostname or "")

    def build_hook_url(self, sender: str) -> str | None:
        """Return the HTTP fallback URL. `/hooks/SENDER` is appended unless `hookUrl` has a path."""
        if self.hook_url and urlsplit(self.hook_url).path.strip("/"):
            return self.hook_url
        # The gateway uses plain HTTP, which would expose the traffic that `wss://` protects.
        gateway = None if (self.url or "").startswith("wss:") else self._build_url("http", GATEWAY_PORT)
        if base := self.hook_url or gateway:
            return urlsplit(base)._replace(path=f"/hooks/{quote(sender, safe='')}").geturl()
        return None

    def _build_url(self, scheme: str, port: int) -> str | None:
        host = self.hostname
        return host and f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


class HubTlsSettings(_RegistrySection):
    cert: Path | None = None
    """Enables TLS on the peer port."""
    key: Path | None = None
    """Default: the key in the `cert` file."""
    ca: Path | None = None
    """The CA certificates for verifying peers. Default: the system CAs."""

    @model_validator(mode="after")
    def _require_cert_for_key(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("`key` requires `cert`")
        return self


class AgentRegistry(_RegistrySection):
    """Load it with `registry_file.load_registry`, which also makes its paths absolute."""

    agent: Name = "hub"
    port: Port = PEER_PORT
    api_port: Port = API_PORT
    peers: dict[Name, PeerSettings] = {}
    groups: dict[Name, Annotated[list[Name], BeforeValidator(coerce_to_list)]] = {}
    listen: Host | None = None
    """The address of the peer port. Default: loopback, or every interface if a peer is remote."""
    tls: HubTlsSettings = Field(default_factory=HubTlsSettings)
    api_token: Token | None = None
    """Default: a generated token; see `registry_file.get_api_token`."""
    api_without_token: bool = False
    """Allows local programs, but not web pages, to use the REST API without the token."""
    conversation_timeout: Duration = DAY
    """How long an active conversation may be idle before it times out."""
    audit_log_path: Path = Path("logs/pulse-audit.jsonl")
    conversations_dir: Path = Path("state/conversations")

    @model_validator(mode="after")
    def _validate_ports_and_groups(self) -> Self:
        if self.port == self.api_port:
            raise ValueError(f"apiPort: {self.port} is already `port`; the two must differ")
        # Hubs often share one peer list, which then includes this hub.
        self.peers.pop(self.agent, None)
        for group, members in self.groups.items():
            if group in self.peers:
                raise ValueError(f"groups.{group}: a peer has this name too")
            for member in members:
                if member != self.agent and member not in self.peers:
                    suggestion = format_suggestion(member, self.peers)
                    raise ValueError(f"groups.{group}: {member!r} is not a peer{suggestion}")
        return self

    @property
    def listen_host(self) -> str:
        """The bind address of the peer port. Empty means all interfaces."""
        return self.listen or ("" if any(peer.is_remote for peer in self.peers.values()) else LOOPBACK)

    @property
    def api_url(self) -> str:
        return f"http://{LOOPBACK}:{self.api_port}"

    def resolve_recipients(self, to: str) -> list[str] | None:
        """Return the peer names for `to`, which is a peer, a group or `*`. Return None if it is unknown."""
        if to in self.peers:
            return [to]
        members = self.peers if to == BROADCAST_ADDRESS else self.groups.get(to)
        return None if members is None else [name for name in dict.fromkeys(members) if name != self.agent]

    def can_ask(self, name: str) -> bool:
        return name in self.peers and self.peers[name].may_ask

    def iter_ignored_keys(self) -> Iterator[str]:
        peers = {f"peers.{name}.": peer for name, peer in self.peers.items()}
        for prefix, entry in {"": self, "tls.": self.tls, **peers}.items():
            yield from (prefix + key for key in entry.model_extra or ())

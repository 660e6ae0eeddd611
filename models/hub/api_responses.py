"""The response models of the hub's REST API."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from ..common.base import Model
from .envelope import HubDeliveryState


class CamelCaseModel(Model):
    """A model whose fields are serialized in camel case."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)


class PeerStatus(CamelCaseModel):
    status: str
    latency_ms: float | None = None
    connected_at: datetime | None = None
    direction: str | None = None
    acknowledges: bool | None = None
    """Whether the peer acknowledges each message. A Node hub does not."""
    backlog: int = 0
    """The number of queued messages."""
    error: str | None = None
    """The error of the last connection attempt."""

    @property
    def connected(self) -> bool:
        return self.status == "connected"


class HubStatus(CamelCaseModel):
    agent: str
    ws_port: int
    api_port: int
    uptime: float
    """In seconds."""
    peers: dict[str, PeerStatus] = {}


class SendReceipt(CamelCaseModel):
    """Confirms that a message is stored. It stays queued until it is delivered."""

    message_id: str
    conversation_id: str
    delivered: bool | None = None
    """Set for a message to a single peer, like `status` and `msg`."""
    status: HubDeliveryState | None = None
    msg: dict[str, Any] | None = None
    """The envelope."""
    results: dict[str, bool] | None = None
    """For a broadcast or a group: `delivered`, by peer."""
    statuses: dict[str, HubDeliveryState] | None = None


def format_peer_lines(peers: Mapping[str, PeerStatus]) -> Iterator[str]:
    for name, peer in peers.items():
        latency = "n/a" if peer.latency_ms is None else f"{round(peer.latency_ms, 1):g}ms"
        line = f"{name}  status={peer.status}  latency={latency}  dir={peer.direction or 'n/a'}"
        error = f"  ({peer.error})" if peer.error and not peer.connected else ""
        yield f"{line}  backlog={peer.backlog}{error}"
    if not peers:
        yield "No peers configured."


def build_peer_records(peers: Mapping[str, PeerStatus]) -> list[dict[str, object]]:
    return [{"name": name, **peer.model_dump(mode="json")} for name, peer in peers.items()]

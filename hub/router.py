"""Manages the set of peers, and stores and queues the messages sent to them."""

import asyncio
import time
from hmac import compare_digest

from ..models.common.base import PulseError
from ..models.common.config_errors import format_suggestion
from ..models.hub.envelope import Envelope, HubDeliveryState, MessageDirection, MessageRecord
from ..models.hub.registry import AgentRegistry
from ..store import StoreError
from .event_stream import HubEventStream
from .outbox import MAX_BYTES, MAX_MESSAGES
from .peer import DELIVERY_WAIT_S, HubPeer, PeerRoute
from .writer import GroupCommitWriter, WriteRequest

STORE_TIMEOUT_S = 10


class UnknownPeerError(PulseError):
    pass


class BacklogFullError(PulseError):
    pass


class MessageRouter:
    def __init__(self, registry: AgentRegistry, writer: GroupCommitWriter, stream: HubEventStream) -> None:
        self.registry, self.writer, self.event_stream = registry, writer, stream
        self.peers: dict[str, HubPeer] = {}
        self.started_at = time.monotonic()

    async def apply_registry(self, registry: AgentRegistry, routes: dict[str, PeerRoute]) -> None:
        """Add, remove and reconnect peers to match `routes`. A removed peer's queue stays in the database."""
        new_names = routes.keys() - self.peers
        added = {name: HubPeer(name, routes[name], self.writer, self.event_stream) for name in new_names}
        if added and self.peers:
            await self.writer.flush_writes()
        await asyncio.gather(*(peer.outbox.load_backlog() for peer in added.values()))
        previous = self.peers
        self.registry, self.peers = registry, {name: added.get(name) or previous[name] for name in routes}
        for peer in added.values():
            peer.start()
        removed = [peer for name, peer in previous.items() if name not in routes]
        changed = [peer for peer in self.peers.values() if peer.route != routes[peer.name]]
        stopping = (peer.stop() for peer in removed)
        await asyncio.gather(*stopping, *(peer.set_route(routes[peer.name]) for peer in changed))

    async def stop(self) -> None:
        peers, self.peers = self.peers, {}
        await asyncio.gather(*(peer.stop() for peer in peers.values()))

    def authenticate_peer(self, name: object, token: object) -> HubPeer | None:
        peer = self.peers.get(name) if isinstance(name, str) else None
        token_bytes = token.encode() if isinstance(token, str) and token.isascii() else b""
        # Compare even for an unknown name, so that timing does not reveal which names exist.
        return peer if compare_digest(token_bytes, peer.route.token.encode() if peer else b"-") else None

    async def send_message(self, envelope: Envelope, wait: bool | None) -> list[MessageRecord]:
        """Store `envelope`, and return a record for each recipient. If `wait`, also wait for delivery.

        With `wait=None` it waits except during a burst, where waiting would cut throughput by a third.
        """
        peers = self._resolve_recipients(envelope.to)
        entries: list[MessageRecord] = []
        for peer in peers:
            state = HubDeliveryState.REFUSED if peer.outbox.is_full else HubDeliveryState.QUEUED
            copy, is_round = envelope.with_addresses(envelope.sender, peer.name), peer is peers[0]
            entries.append(MessageRecord(copy, MessageDirection.OUT, peer.name, state, envelope.to, is_round))
        stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def enqueue_entries() -> None:
            for peer, entry in zip(peers, entries, strict=True):
                if entry.serial and entry.state is HubDeliveryState.QUEUED:
                    peer.outbox.add_entry(entry)
            if not stored.done():
                stored.set_result(None)

        def on_expired(error: StoreError) -> None:
            if not stored.done():
                stored.set_exception(StoreError(f"the message was not stored, since {error}"))

        deadline = time.monotonic() + STORE_TIMEOUT_S
        self.writer.enqueue_write(WriteRequest(entries, enqueue_entries, on_expired, deadline))
        await stored
        if wait is None:
            wait = not all(peer.outbox.is_bursting for peer in peers)
        if wait and len(peers) == 1:
            await _wait_for_delivery(peers[0], entries[0])
        elif wait:
            await asyncio.gather(*map(_wait_for_delivery, peers, entries, strict=True))
        return entries

    def _resolve_recipients(self, to: str) -> list[HubPeer]:
        names = self.registry.resolve_recipients(to)
        if names is None:
            known = [*self.registry.peers, *self.registry.groups]
            raise UnknownPeerError(f"{to!r} is neither a peer nor a group{format_suggestion(to, known)}")
        peers = [self.peers[name] for name in names if name in self.peers]
        if names and not peers:
            raise StoreError("the message was not stored, since the hub is starting or stopping")
        if peers and all(peer.outbox.is_full for peer in peers):
            limit = f"{MAX_MESSAGES:,} messages or {MAX_BYTES >> 20} MiB"
            raise BacklogFullError(f"the backlog for {to} is at its limit of {limit}")
        return peers


async def _wait_for_delivery(peer: HubPeer, entry: MessageRecord) -> None:
    if entry.state is HubDeliveryState.QUEUED and peer.is_responsive:
        state = await peer.outbox.wait_for_delivery(entry.envelope.id, DELIVERY_WAIT_S)
        if state is not HubDeliveryState.QUEUED:
            entry.state = state

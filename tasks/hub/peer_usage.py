"""Per-peer access settings and usage counters."""

from collections.abc import Generator
from contextlib import contextmanager
from datetime import datetime

from ...models.hub.inbound_message import PeerMessage
from ...models.hub.peer_access import MAX_EVENTS_PER_HOUR, NoReplyReason, PeerAccess, PeerUsage
from ...store import Db, events
from ...store.hub.inbound_messages import PEER_USAGE
from ..runtime.context import Runtime


def get_peer_access(runtime: Runtime, peer: str) -> PeerAccess:
    return runtime.config.peers.get(peer) or PeerAccess()


class PeerUsageCache(dict[str, PeerUsage]):
    """The usage by peer during one transaction, so that a batch reads and writes each value once."""

    def __init__(self, db: Db, now: datetime) -> None:
        self._db, self._now = db, now

    def __missing__(self, peer: str) -> PeerUsage:
        return PEER_USAGE.get(self._db, peer) or PeerUsage()

    def record_no_reply(self, message: PeerMessage, reason: NoReplyReason, detail: str = "") -> None:
        self[message.peer] = usage = self[message.peer].with_no_reply(reason, message.message_id, self._now)
        if usage.events.count <= MAX_EVENTS_PER_HOUR:
            text = f"{message.message_id} from {message.peer} {reason.description}. {detail}".strip()
            if usage.events.count == MAX_EVENTS_PER_HOUR:
                text += " Further occurrences in this hour are only counted."
            data = {"reason": reason, **message.ids}
            events.add_event(self._db, "peer.silence", message.peer, text, self._now, **data)


@contextmanager
def open_usage_cache(db: Db, now: datetime) -> Generator[PeerUsageCache]:
    yield (cache := PeerUsageCache(db, now))
    for peer, usage in cache.items():
        PEER_USAGE.put(db, peer, usage)

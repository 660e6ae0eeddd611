"""Converts inbound peer messages to `network` signals."""

from datetime import datetime
from functools import cache, partial

from ...models.checks.readings import Status
from ...models.common.times import get_utc_now
from ...models.hub.inbound_message import PeerMessage, extract_masked_text, format_peer_location
from ...models.hub.peer_access import MAX_SIGNALS_PER_MINUTE, NoReplyReason
from ...models.signals.event import SignalEvent
from ...store import Db
from ...store.hub import inbound_messages, messages
from ...store.signals import queue
from ..config.resolved_config import ResolvedConfig
from ..runtime.context import Runtime
from ..signals import ingest
from .cursor import POLL_INTERVAL_S, HubMessageCursor
from .peer_usage import open_usage_cache

MAX_PENDING_SIGNALS = 10_000
"""While this many signals are unscored, the cursor does not advance."""
MAX_BATCH_BYTES = 200_000
CURSOR = HubMessageCursor("signals")


def emit_signals(runtime: Runtime) -> float:
    """Process one batch, and return the seconds until the next."""
    resolved = runtime.resolved
    with runtime.store.read_transaction() as db:
        if not CURSOR.is_behind(db) or is_backlog_full(db, resolved):
            return POLL_INTERVAL_S
        if has_consumers := bool(resolved.modules or resolved.extensions.receives_all_signals):
            batch, through = CURSOR.read_batch(db, get_utc_now())
        else:
            batch, through = [], messages.get_latest_serial(db)
    with runtime.store.write_transaction() as db:
        wait_s = CURSOR.advance_to(db, _enqueue_batch(db, resolved, batch, get_utc_now()) or through)
    return wait_s if has_consumers else POLL_INTERVAL_S


def is_backlog_full(db: Db, resolved: ResolvedConfig) -> bool:
    return queue.count_waiting(db, resolved.modules) >= MAX_PENDING_SIGNALS


def list_matching_modules(resolved: ResolvedConfig, peer: str) -> list[str]:
    sample = SignalEvent(
        source="network", location=format_peer_location(peer), delta_type="created", timestamp=0, features={}
    )
    return [name for name, module in resolved.modules.items() if module.matches_signal(sample)]


def list_peer_notifying_modules(resolved: ResolvedConfig) -> set[str]:
    """Return the modules that notify a peer. They receive no peer messages, to prevent a feedback loop."""
    config = resolved.config
    return {
        name
        for name, module in resolved.modules.items()
        for channel in ([module.channel] if module.channel else config.get_alert_channels(name, Status.WARN))
        if channel in config.routes and config.routes[channel].is_peer
    }


def _enqueue_batch(db: Db, resolved: ResolvedConfig, batch: list[PeerMessage], now: datetime) -> int | None:
    """Enqueue `batch` as signals. Return the last serial processed if `MAX_BATCH_BYTES` ended it early."""
    excluded, receives_all = list_peer_notifying_modules(resolved), resolved.extensions.receives_all_signals
    list_matching = cache(partial(list_matching_modules, resolved))
    signals: list[SignalEvent] = []
    size, stopped_at = 0, None
    with open_usage_cache(db, now) as usage:
        for message in batch:
            if excluded.issuperset(list_matching(message.peer)) and not receives_all:
                continue
            usage[message.peer] = usage[message.peer].with_signal(message.received_at)
            if usage[message.peer].signals.count > MAX_SIGNALS_PER_MINUTE:
                usage.record_no_reply(message, NoReplyReason.RATE_LIMIT)
                continue
            envelope = inbound_messages.get_envelope(db, message.serial)
            signals.append(message.as_signal(extract_masked_text(envelope)))
            if (size := size + len(envelope)) >= MAX_BATCH_BYTES:
                stopped_at = message.serial
                break
    ingest.enqueue_signals(db, resolved, signals, now, excluded=excluded)
    return stopped_at

"""The entry point of the signal queue, for every source."""

from collections.abc import Container
from datetime import datetime

from ...models.signals.event import SignalEvent
from ...store import Db
from ...store.signals import queue
from ..config.resolved_config import ResolvedConfig


def enqueue_signals(
    db: Db, config: ResolvedConfig, signals: list[SignalEvent], now: datetime, excluded: Container[str] = ()
) -> int:
    """Store each signal for its matching modules, and return the number of signals that matched any."""
    modules = [(name, module) for name, module in config.modules.items() if name not in excluded]
    matches = [(item, [name for name, module in modules if module.matches_signal(item)]) for item in signals]
    fallback = [queue.NO_MODULE] if config.extensions.receives_all_signals else []
    queue.add_signals(db, [(signal, names or fallback) for signal, names in matches], now)
    return sum(bool(names) for _, names in matches)

"""The service that collects file and time signals while Pulse runs."""

from datetime import datetime

from ...models.common.times import MINUTE, get_utc_now
from ...models.signals.event import LastTick, SignalEvent
from ...store.relevance import decisions
from ...store.signals.state import LAST_TICK
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from . import ingest
from .watcher import FileWatcher

TICK_INTERVAL_S = 900


class SignalService:
    """Applies configuration reloads. watchdog is imported when the first directory is watched."""

    def __init__(self, runtime: Runtime) -> None:
        self._loop = PeriodicWorker("signals", self._run_iteration, runtime.store)
        self._file_watcher = FileWatcher(runtime, self._loop.trigger_now)
        self._ticker = Ticker(runtime)

    def start(self) -> None:
        """Start watching. Every file change after this returns produces a signal."""
        self._file_watcher.apply_config()
        self._loop.start()

    def stop(self) -> None:
        """Stop watching. Changes that are still debounced are detected at the next start."""
        self._loop.stop()
        self._file_watcher.close()

    def get_health_error(self) -> str:
        return self._loop.get_health_error()

    def _run_iteration(self) -> float:
        self._ticker.emit_tick(get_utc_now())
        return self._file_watcher.run_iteration()


class Ticker:
    """Emits a tick every quarter of an hour. Missed ticks are skipped, and a restart repeats none."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._quarter: int | None = None

    def emit_tick(self, now: datetime) -> None:
        resolved, quarter = self._runtime.resolved, int(now.timestamp() // TICK_INTERVAL_S)
        subscribers = [name for name, module in resolved.modules.items() if module.ticks]
        if quarter == self._quarter or not subscribers:
            return
        with self._runtime.store.write_transaction() as db:
            last = LAST_TICK.get(db) or LastTick(first=now)
            if last.quarter != quarter:
                latest = filter(None, (decisions.get_latest_decision(db, name) for name in subscribers))
                last_activation = max((decision.decided_at for decision in latest), default=last.first)
                minutes = max((now - last_activation) / MINUTE, 0)
                tick = SignalEvent.from_tick(now.astimezone(resolved.config.timezone), minutes)
                ingest.enqueue_signals(db, resolved, [tick], now)
                LAST_TICK.put(db, LastTick(first=last.first, quarter=quarter))
        self._quarter = quarter

"""A thread that calls a function repeatedly, and survives its exceptions."""

import logging
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import Protocol

from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...store import Store

log = logging.getLogger(__name__)

ERROR_RETRY_DELAY_S = 2.0
STALL_TIMEOUT_S = 90.0
MAX_THROTTLE_S = 0.5


class BackgroundService(Protocol):
    def start(self) -> None: ...
    def stop(self) -> None: ...


class PeriodicWorker:
    """`iteration` returns the seconds until its next call. A commit on one of `topics` triggers it early.

    It waits after each iteration for `throttle` times the iteration's duration, even if triggered.
    Under load, this batches its work and lets other writers take the database lock.
    """

    def __init__(
        self,
        name: str,
        iteration: Callable[[], float],
        store: Store,
        topics: Collection[str] = (),
        *,
        throttle: float = 0,
    ) -> None:
        self.last_error = ""
        """The exception of the last iteration, or ""."""
        self._last_run_at = monotonic()
        self._iteration, self._store, self._topics, self._throttle = iteration, store, topics, throttle
        self._triggered, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=f"pulse-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def trigger_now(self) -> None:
        self._triggered.set()

    def stop(self, timeout_s: float = 5) -> None:
        self._stopped.set()
        self.trigger_now()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def get_health_error(self) -> str:
        """Return the last error or a stall message, or "". It assumes that iterations are short."""
        is_stalled = monotonic() - self._last_run_at > STALL_TIMEOUT_S
        return self.last_error or (f"{self._thread.name} is stalled" if is_stalled else "")

    def _on_commit(self, topics: set[str]) -> None:
        if not topics.isdisjoint(self._topics):
            self.trigger_now()

    def _run_loop(self) -> None:
        unsubscribe = self._store.add_listener(self._on_commit)
        while True:
            self._triggered.clear()
            if self._stopped.is_set():
                break
            started_at = monotonic()
            try:
                delay, self.last_error = self._iteration(), ""
            except Exception as error:
                cause = mask_secrets(format_exception(error))
                if cause != self.last_error:
                    log.error("%s: %s", self._thread.name, cause)
                self.last_error = cause
                self._stopped.wait(ERROR_RETRY_DELAY_S)
            else:
                self._last_run_at = monotonic()
                throttle_s = min(self._last_run_at - started_at, MAX_THROTTLE_S) * self._throttle
                self._stopped.wait(throttle_s)
                self._triggered.wait(max(delay - throttle_s, 0))
        unsubscribe()

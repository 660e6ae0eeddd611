"""Runs the requests of concurrent callers in batches, as for a group commit."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future


class BatchExecutor[T]:
    """Calls `process_batch` in a thread, at most once in `min_interval_s`. The thread exits when idle."""

    def __init__(self, name: str, process_batch: Callable[[list[T]], None], min_interval_s: float) -> None:
        self._name, self._process_batch, self._min_interval_s = name, process_batch, min_interval_s
        self._queue: list[tuple[T, Future[None]]] = []
        self._lock = threading.Lock()
        self._is_running = False

    def submit(self, item: T) -> Future[None]:
        """Return a future with the outcome of the batch that contains `item`. That batch starts later."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # a caller that stops waiting cannot withdraw its item
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run_batches, name=f"pulse-{self._name}", daemon=True).start()
                self._is_running = True
            self._queue.append((item, future))
        return future

    def _run_batches(self) -> None:
        while True:
            with self._lock:
                batch, self._queue = self._queue, []
                self._is_running = bool(batch)
            if not batch:
                return
            next_batch_at = time.monotonic() + self._min_interval_s
            try:
                self._process_batch([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for _, future in batch:
                    future.set_result(None)
            time.sleep(max(next_batch_at - time.monotonic(), 0))

"""Timeouts and cancellation for blocking calls that have no timeout, or only one per read."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta

from ..models.common.times import format_duration

STOP_POLL_INTERVAL_S = 0.25


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Start `function` in a daemon thread. Unlike an executor's, it blocks no other work or the exit."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="pulse-background", daemon=True).start()
    return future


def run_with_timeout[T](timeout: timedelta, function: Callable[[], T]) -> T:
    """Run `function` in a daemon thread. After `timeout`, raise `TimeoutError`; the thread keeps running."""
    future = run_in_thread(function)
    if not wait([future], timeout.total_seconds()).done:
        raise TimeoutError(f"no result within {format_duration(timeout)}")
    return future.result()


def run_until_stopped[T](stop: threading.Event, function: Callable[[], T]) -> T | None:
    """Run `function` in a daemon thread. Return None once `stop` is set; the thread keeps running."""
    if stop.is_set():
        return None
    future = run_in_thread(function)
    while not stop.is_set():
        if wait([future], STOP_POLL_INTERVAL_S).done:
            return future.result()
    return None

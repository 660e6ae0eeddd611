"""A priority queue of items whose due times can change."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from math import inf


class TimerQueue[T]:
    """Not thread-safe. Call `add_item` whenever an item's time changes; its earlier timers are skipped."""

    def __init__(self, get_time: Callable[[T], float]) -> None:
        """`get_time` returns an item's current due time, or `inf` if it has none."""
        self._get_time = get_time
        self._heap: list[tuple[float, int, T]] = []
        self._sequence = count()

    def add_item(self, item: T) -> None:
        if (due_at := self._get_time(item)) < inf:
            heappush(self._heap, (due_at, next(self._sequence), item))

    def replace_items(self, items: Iterable[T]) -> None:
        self._heap.clear()
        for item in items:
            self.add_item(item)

    def get_next_time(self) -> float:
        """Return the earliest due time, or `inf` if the queue is empty."""
        while self._heap:
            due_at, _, item = self._heap[0]
            if due_at == self._get_time(item):
                return due_at
            heappop(self._heap)
        return inf

    def pop_due(self, now: float) -> T | None:
        """Remove and return the earliest item, if it is due at `now`."""
        return heappop(self._heap)[2] if self.get_next_time() <= now else None

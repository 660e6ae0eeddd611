"""The probe results that await the recorder. The buffer fills only while the database is unwritable."""

import threading
from collections import Counter, deque
from collections.abc import Sequence

from ...models.incidents.incident import CONFIRMATION_COUNT
from .probe import ProbeResult


class ResultBuffer:
    """A thread-safe queue. Over `capacity` it evicts a quarter, so the amortized cost stays low."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._results: deque[ProbeResult] = deque()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._results)

    def add_result(self, result: ProbeResult) -> None:
        with self._lock:
            self._results.append(result)
            if len(self._results) > self._capacity:
                self._results = deque(_select_retained(list(self._results), self._capacity * 3 // 4))

    def list_failing_checks(self) -> list[str]:
        with self._lock:
            return [result.name for result in self._results if result.reading.status.is_failing]

    def take_batch(self, max_size: int) -> list[ProbeResult]:
        with self._lock:
            return [self._results.popleft() for _ in range(min(len(self._results), max_size))]

    def restore_batch(self, batch: Sequence[ProbeResult]) -> None:
        """Put back a batch that could not be recorded."""
        with self._lock:
            self._results.extendleft(reversed(batch))


def _select_retained(results: Sequence[ProbeResult], count: int) -> list[ProbeResult]:
    """Return the `count` results that matter most, in their original order.

    The results that confirm a state change rank above repeats, and failing results above healthy ones.
    Within a rank each check loses its oldest results first, so a flapping check cannot displace another.
    """
    streaks: dict[str, tuple[object, int]] = {}
    ranks: list[tuple[bool, bool]] = []
    for result in results:
        state = result.reading.status, set(result.reading.parts), set(result.prompts or ())
        previous_state, length = streaks.get(result.name, (None, 0))
        length = length + 1 if state == previous_state else 1
        streaks[result.name] = state, length
        ranks.append((length <= CONFIRMATION_COUNT, result.reading.status.is_failing or bool(result.prompts)))

    newer_counts = Counter[object]()
    priorities: dict[int, tuple[tuple[bool, bool], int]] = {}
    for index in reversed(range(len(results))):
        group = results[index].name, ranks[index]
        priorities[index] = ranks[index], -newer_counts[group]
        newer_counts[group] += 1
    retained = sorted(priorities, key=priorities.__getitem__, reverse=True)[:count]
    return [results[index] for index in sorted(retained)]

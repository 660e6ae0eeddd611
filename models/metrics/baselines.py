"""Fixed-size summaries of a metric's past, against which the anomaly detector compares new samples."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from math import inf
from typing import Annotated

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

MIN_OBSERVATIONS = 40
"""A `RangeEnvelope` reports nothing until it has seen this many values."""
MIN_DRIFT_BLOCKS, MAX_BLOCKS = 7, 14
MAX_CLUSTERS = 12
PROFILE_PERIODS = 5
"""A `SeasonalProfile` is an exponential average over about this many days or weeks."""

type Floats = Annotated[
    array[float],
    GetPydanticSchema(
        lambda _type, _handler: core_schema.no_info_plain_validator_function(
            lambda values: array("d", values),
            serialization=core_schema.plain_serializer_function_ser_schema(list),
        )
    ),
]
"""A quarter of the memory of `list[float]`. It is stored as a JSON list."""


def create_floats(length: int = 0) -> array[float]:
    return array("d", [0] * length)


@dataclass(slots=True)
class RangeEnvelope:
    """The range of a signal over its last `MAX_BLOCKS` blocks of samples."""

    lows: Floats = field(default_factory=create_floats)
    highs: Floats = field(default_factory=create_floats)
    count: int = 0

    @property
    def bounds(self) -> tuple[float, float]:
        return min(self.lows), max(self.highs)

    def start_block(self) -> None:
        if self.count:
            for extremes in (self.lows, self.highs):
                del extremes[: 1 - MAX_BLOCKS]
            # The new block starts with an empty range, which any value inside the envelope replaces.
            low, high = self.bounds
            self.lows.append(high)
            self.highs.append(low)

    def is_drifting_out(self, value: float, margin: float) -> bool:
        """Return whether `value` is the first of its block to leave the earlier blocks' range by `margin`.

        `observe_value` misses a gradual change, because each sample widens the range for the next one.
        """
        if len(self.lows) <= MIN_DRIFT_BLOCKS or self.lows[-1] <= value <= self.highs[-1]:
            return False
        low, high = min(self.lows[:-1]), max(self.highs[:-1])
        tolerance = margin * (high - low)
        return value < low - tolerance <= self.lows[-1] or self.highs[-1] <= high + tolerance < value

    def observe_value(self, value: float) -> float:
        """Include `value`, and return how far outside the range it was, as a fraction of the range."""
        if not self.count:
            self.lows.append(value)
            self.highs.append(value)
        self.count += 1
        if self.lows[-1] <= value <= self.highs[-1]:
            return 0
        low, high = self.bounds
        self.lows[-1], self.highs[-1] = min(self.lows[-1], value), max(self.highs[-1], value)
        excess = max(low - value, value - high)
        if excess <= 0 or self.count <= MIN_OBSERVATIONS:
            return 0
        return excess / (high - low) if high > low else inf


@dataclass(slots=True)
class ValueClusters:
    """The intervals in which a metric's values have fallen, such as one for idle and one for busy."""

    starts: Floats = field(default_factory=create_floats)
    ends: Floats = field(default_factory=create_floats)

    def observe_value(self, value: float) -> float:
        """Include `value`. If it lies between two clusters, return the distance to the nearer one."""
        starts, ends = self.starts, self.ends
        index = bisect_right(starts, value)
        if index and value <= ends[index - 1]:
            return 0
        distance = min(value - ends[index - 1], starts[index] - value) if 0 < index < len(starts) else 0
        starts.insert(index, value)
        ends.insert(index, value)
        if len(starts) > MAX_CLUSTERS:
            narrowest_gap = min(range(1, len(starts)), key=lambda gap: starts[gap] - ends[gap - 1])
            del starts[narrowest_gap], ends[narrowest_gap - 1]
        return distance


@dataclass(slots=True)
class SeasonalProfile:
    """A metric's usual minimum, mean and maximum in each time slot of a day or a week."""

    slot_s: int
    period_counts: Floats
    lows: Floats
    means: Floats
    highs: Floats
    current_slot: int = 0
    """The number of slots since the epoch. The `current_*` fields summarize its samples so far."""
    current_count: int = 0
    current_sum: float = 0
    current_low: float = 0
    current_high: float = 0

    @classmethod
    def create_empty(cls, slot_s: int, slot_count: int) -> SeasonalProfile:
        counts, lows, means, highs = (create_floats(slot_count) for _ in range(4))
        return cls(slot_s, counts, lows, means, highs)

    @property
    def usual_range(self) -> tuple[float, float] | None:
        """For the slot of the latest sample. None until that slot has been seen in an earlier period."""
        index = self.current_slot % len(self.means)
        return (self.lows[index], self.highs[index]) if self.period_counts[index] else None

    def observe_value(self, local_time_s: float, value: float) -> float | None:
        """Include `value`, and return its residual: the difference from the slot's usual mean, if known."""
        slot = int(local_time_s // self.slot_s)
        if slot != self.current_slot or not self.current_count:
            self._finish_slot()
            self.current_slot, self.current_count, self.current_sum = slot, 0, 0
            self.current_low = self.current_high = value
        self.current_count += 1
        self.current_sum += value
        self.current_low, self.current_high = min(self.current_low, value), max(self.current_high, value)
        index = slot % len(self.means)
        return value - self.means[index] if self.period_counts[index] else None

    def _finish_slot(self) -> None:
        if self.current_count:
            index = self.current_slot % len(self.means)
            self.period_counts[index] = weight = min(self.period_counts[index] + 1, PROFILE_PERIODS)
            self.lows[index] += (self.current_low - self.lows[index]) / weight
            self.means[index] += (self.current_sum / self.current_count - self.means[index]) / weight
            self.highs[index] += (self.current_high - self.highs[index]) / weight

"""Tracks the series of a `prometheus` check, to distinguish a missing series from a rotated label."""

from collections.abc import Collection
from datetime import datetime

from ..common.base import Model
from ..common.times import DAY, HOUR

MIN_EXPECTED_AGE = HOUR
"""A series that appears after the first probe is expected once it has existed this long."""
MAX_MISSING_AGE = DAY


class SeriesInventory(Model):
    scope: str
    """A hash of the settings that select the series."""
    expected: frozenset[str]
    """It includes the missing series."""
    new_since: dict[str, datetime] = {}
    missing_since: dict[str, datetime] = {}

    def with_series(self, names: Collection[str], now: datetime) -> SeriesInventory:
        """Return the inventory after a probe that found `names`. Each new series replaces a missing one."""
        new_since = {name: self.new_since.get(name, now) for name in names if name not in self.expected}
        missing_since = {name: self.missing_since.get(name, now) for name in self.expected.difference(names)}
        pairs = list(zip(sorted(missing_since), sorted(new_since), strict=False))
        removed = {name for name, since in missing_since.items() if now - since >= MAX_MISSING_AGE}
        added = {name for name, since in new_since.items() if now - since >= MIN_EXPECTED_AGE}
        removed.update(old_name for old_name, _ in pairs)
        added.update(new_name for _, new_name in pairs)
        return SeriesInventory(
            scope=self.scope,
            expected=(self.expected - removed) | added,
            new_since={name: since for name, since in new_since.items() if name not in added},
            missing_since={name: since for name, since in missing_since.items() if name not in removed},
        )

"""Briefing entries: items with their bucket, urgency, history and conflicts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from enum import StrEnum
from functools import cached_property

from ..common.base import Model
from .items import BriefingItem, compute_id

COMMITMENTS_SOURCE = ""
"""The source of the user's commitments. No collector can have this name."""


class Bucket(StrEnum):
    """In the order of the message's sections."""

    YOURS = "YOURS"
    PREP = "PREP"
    DISPATCH = "DISPATCH"
    SKIP = "SKIP"

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Bucket.YOURS: "only you can do or decide it",
    Bucket.PREP: "prepare for it",
    Bucket.DISPATCH: "quick to answer or delegate",
    Bucket.SKIP: "nothing to do today",
}


@dataclass
class BriefingEntry:
    source: str
    item: BriefingItem
    today: date
    zone: tzinfo
    private: bool = False
    days_listed: int = 1
    """1 on the entry's first day in the briefing."""
    previous_bucket: Bucket | None = None
    is_new: bool = False
    """Whether an earlier briefing of the same day lacked the entry."""
    conflict: BriefingEntry | None = None
    bucket: Bucket = Bucket.YOURS
    next_step: str = ""

    @cached_property
    def days_left(self) -> int | None:
        """The number of days until the item is due or starts."""
        item = self.item
        if item.kind == "event" and item.start:
            return max((item.start.astimezone(self.zone).date() - self.today).days, 0)
        return (item.due - self.today).days if item.due else None

    @property
    def is_urgent(self) -> bool:
        """An urgent entry is never skipped, whatever the LLM returns, even after a prompt injection."""
        is_due = self.item.kind != "event" and self.days_left is not None and self.days_left <= 0
        is_commitment = self.source == COMMITMENTS_SOURCE
        return is_due or is_commitment or bool(self.conflict) or self.item.priority == "urgent"

    @property
    def rank(self) -> int:
        """Entries with a lower rank come first in the prompt and in the message."""
        if self.item.kind == "event" and self.days_left == 0:
            return 0
        if self.is_urgent:
            return 1
        if self.item.priority == "high":
            return 2
        if self.item.bulk or self.item.priority == "low":
            return 5
        return 3 if self.days_left is not None and self.days_left <= 2 else 4


class BriefingState(Model):
    """The contents of the latest briefing."""

    day: date = date.min
    fingerprint: str = ""
    sent: bool = False
    """Whether a message was queued on that day."""
    item_history: dict[str, dict[str, tuple[date, Bucket]]] = {}
    """By source and item id: the day on which the item first appeared, and its latest bucket."""

    def apply_history(self, entry: BriefingEntry) -> None:
        history = self.item_history.get(entry.source, {})
        first_day, entry.previous_bucket = history.get(entry.item.id, (entry.today, None))
        entry.days_listed = max((entry.today - first_day).days, 0) + 1
        entry.is_new = self.sent and self.day == entry.today and entry.previous_bucket is None

    def build_next_state(
        self, entries: Sequence[BriefingEntry], missing: Sequence[str], day: date, *, sent: bool
    ) -> BriefingState:
        """Keep the history of `missing` sources, so that their items are not new when they return."""
        history = {source: self.item_history[source] for source in missing if source in self.item_history}
        for entry in entries:
            first_day = date.fromordinal(day.toordinal() - entry.days_listed + 1)
            history.setdefault(entry.source, {})[entry.item.id] = first_day, entry.bucket
        fingerprint = compute_fingerprint(entries, missing)
        return BriefingState(day=day, fingerprint=fingerprint, sent=sent, item_history=history)


def hash_item(item: BriefingItem) -> str:
    """Return a hash that ignores numbers in `item.detail`, such as "seen 5 min ago"."""
    times = [value.timestamp() for value in (item.start, item.end) if value and item.kind == "event"]
    detail = re.sub(r"\d+", "N", item.detail)
    return compute_id(
        item.id, item.kind, item.title, item.who, item.where, item.due, item.priority, times, detail
    )


def compute_fingerprint(entries: Iterable[BriefingEntry], missing: Iterable[str]) -> str:
    return compute_id(sorted((entry.source, hash_item(entry.item)) for entry in entries), sorted(missing))


def mark_conflicts(entries: Iterable[BriefingEntry]) -> None:
    """Set each event's `conflict` to an overlapping event. One meeting in two calendars is no conflict."""
    meetings: dict[tuple[datetime, datetime, str], list[BriefingEntry]] = {}
    for entry in entries:
        item = entry.item
        if item.kind == "event" and item.busy and not item.all_day and item.start and item.end:
            # Compare in UTC: within one zone, Python compares wall-clock times, which repeat when DST ends.
            start, end = item.start.astimezone(UTC), item.end.astimezone(UTC)
            if start < end:
                meetings.setdefault((start, end, item.title.casefold()), []).append(entry)
    latest_end, latest = datetime.min.replace(tzinfo=UTC), list[BriefingEntry]()
    for start, end, title in sorted(meetings):
        duplicates = meetings[start, end, title]
        if start < latest_end:
            for entry in duplicates:
                entry.conflict = latest[0]
            for entry in latest if latest[0].conflict is None else ():
                entry.conflict = duplicates[0]
        if end > latest_end:
            latest_end, latest = end, duplicates


def sort_by_urgency(entries: Iterable[BriefingEntry]) -> list[BriefingEntry]:
    """Sort by rank. Within a rank, interleave the sources so that a large one cannot displace the others."""
    source_counts = Counter[tuple[int, str]]()

    def get_sort_key(entry: BriefingEntry) -> tuple[int, float]:
        if (rank := entry.rank) == 0 and entry.item.start:
            return rank, entry.item.start.timestamp()
        source_counts[rank, entry.source] += 1
        return rank, source_counts[rank, entry.source]

    by_due_date = sorted(entries, key=lambda entry: (entry.days_left is None, entry.days_left))
    return sorted(by_due_date, key=get_sort_key)

"""The items of a digest, the rules that make an item new, and the digest's message."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from enum import StrEnum
from hashlib import sha256
from typing import Any

from ..brain.calls import Spend, format_usd
from ..brain.diagnoses import REUSE_TTL
from ..checks.readings import Status
from ..common.base import Model
from ..common.text import format_count, truncate_text
from ..common.times import DAY, HOUR, MINUTE, format_duration, format_timestamp
from ..events import Event
from ..incidents.incident import CheckState, Incident
from ..logs.levels import LogLevel
from ..logs.patterns import NotifyReason, PatternRepeatCount
from ..notifications.notification import Message, MessageSection

INITIAL_PERIOD = DAY
"""The period that the first digest covers."""
SEEN_TTL = 8 * DAY
"""Longer than a week, so that a weekly job's warning is not new every time."""
MAX_LINES, MAX_LINE_LENGTH, MAX_EXPLAINED_ITEMS = 8, 220, 20
FORECAST_THRESHOLDS = (2 * DAY, 7 * DAY)
"""A disk item is new when the forecast time until full falls below each of these."""
DIAGNOSIS_GRACE_PERIOD = 10 * MINUTE


class DigestTopic(StrEnum):
    """The sections of a digest, in message order."""

    INCIDENTS = "Incidents"
    WARNINGS = "Warnings"
    LOGS = "Logs"
    ANOMALIES = "Anomalies"
    DISKS = "Disks"
    TASKS = "Tasks"


class DigestState(Model):
    """What previous digests have covered. The morning and evening digests share it."""

    until: datetime
    last_event_id: int = 0
    seen: dict[str, datetime] = {}
    """The time of the last digest that included each item key."""
    explained: dict[str, datetime] = {}
    """The same, for the item keys that the LLM has explained."""

    def is_in_last_digest(self, key: str) -> bool:
        return self.seen.get(key) == self.until


@dataclass(frozen=True)
class DigestItem:
    """One line of a digest."""

    topic: DigestTopic
    text: str
    is_new: bool = False
    """Whether the item triggers a digest. Other items are sent only together with new ones."""
    key: str = ""
    """Identifies the item in `DigestState`."""
    evidence: str = ""
    """The text for the LLM. Empty if the item needs no explanation or is private."""
    diagnosed: bool = False


@dataclass(frozen=True)
class Digest:
    previous: DigestState
    now: datetime
    zone: tzinfo
    last_event_id: int
    items: Sequence[DigestItem]
    period_spend: Spend
    month_spend: Spend

    @property
    def new_items(self) -> list[DigestItem]:
        return [item for item in self.items if item.is_new]

    @property
    def unexplained_items(self) -> list[DigestItem]:
        """The new items that need an LLM explanation, one for each key."""
        explained_keys = {*self.previous.explained, *(item.key for item in self.items if item.diagnosed)}
        candidates = (item for item in self.new_items if item.evidence)
        by_key = {item.key: item for item in candidates if item.key not in explained_keys}
        return list(by_key.values())[:MAX_EXPLAINED_ITEMS]

    @property
    def period(self) -> str:
        return f"since {format_timestamp(self.previous.until, self.now, self.zone)}"

    def build_next_state(self, explained: Iterable[DigestItem] = ()) -> DigestState:
        previous, seen_keys = self.previous, {item.key for item in self.items if item.key}
        explained_keys = {item.key for item in explained}
        explained_keys |= {item.key for item in self.items if item.diagnosed}
        explained_keys |= seen_keys & previous.explained.keys()
        return DigestState(
            until=self.now,
            last_event_id=self.last_event_id,
            seen=_filter_since(previous.seen, self.now - SEEN_TTL) | dict.fromkeys(seen_keys, self.now),
            explained=_filter_since(previous.explained, self.now - REUSE_TTL)
            | dict.fromkeys(explained_keys, self.now),
        )

    def build_sections(self) -> list[MessageSection]:
        """Return one section of bounded size for each topic, with new items first."""
        sections: list[MessageSection] = []
        new_first = sorted(self.items, key=lambda item: not item.is_new)
        for topic in DigestTopic:
            items = [item for item in new_first if item.topic is topic]
            texts = (" ".join(item.text.split()) for item in items[:MAX_LINES])
            lines = [f"• {truncate_text(text, MAX_LINE_LENGTH)}" for text in texts]
            if omitted := items[MAX_LINES:]:
                new_count = sum(item.is_new for item in omitted)
                new_text = f", {new_count:,} of them new" if new_count else ""
                lines.append(f"and {len(omitted):,} more{new_text}; see pulse status")
            if lines:
                sections.append(MessageSection(heading=topic, text="\n".join(lines)))
        if (month := self.month_spend).calls or self.period_spend.calls:
            total = format_usd(month.usd) if month.usd else format_count(month.calls, "call")
            sections.append(MessageSection(heading="Spend", text=f"{self.period_spend}; {total} this month"))
        return sections

    def build_message(self, title: str, explanation: str = "") -> Message:
        extra = [MessageSection(heading="What is new, explained", text=explanation)] if explanation else []
        return Message(title=f"{title}, {self.period}", sections=(*self.build_sections(), *extra))


def build_incident_item(
    incident: Incident, diagnosis: str, *, is_new: bool, now: datetime, zone: tzinfo
) -> DigestItem:
    opened = format_timestamp(incident.opened_at, now, zone)
    duration = format_duration((incident.closed_at or now) - incident.opened_at)
    if incident.is_open:
        timeline = f"failing since {opened}{', acknowledged' * bool(incident.acked_at)}"
    else:
        timeline = f"failed {opened} for {duration}, recovered"
    # Explain only if the diagnosis failed or was skipped. An UNKNOWN reading has its own hint.
    is_pending = incident.is_open and now - incident.notified_at < DIAGNOSIS_GRACE_PERIOD
    skip_evidence = diagnosis or is_pending or incident.severity is Status.UNKNOWN
    summary = _get_first_line(incident.message)
    if diagnosis:
        summary = f"{truncate_text(summary, 90)} — {_get_first_line(diagnosis)}"
    return DigestItem(
        DigestTopic.INCIDENTS,
        f"{incident.check}: {timeline}: {summary}",
        is_new,
        _hash_key("incident", incident.check, incident.cause or _mask_numbers(incident.message)),
        "" if skip_evidence else f"{incident.check}, {timeline}: {incident.message}",
        diagnosed=bool(diagnosis),
    )


class CheckWarning(Model):
    """An active or past warning of a check."""

    check: str
    message: str
    cause: str = ""
    is_active: bool = False
    is_self_explanatory: bool = False


def iter_warning_items(warnings: Iterable[CheckWarning], previous: DigestState) -> Iterator[DigestItem]:
    """Yield an item for each cause in `warnings`, which are sorted oldest first. Numbers are ignored."""
    by_key = {
        _hash_key("warning", warning.check, warning.cause or _mask_numbers(warning.message)): warning
        for warning in warnings
    }
    for key, warning in sorted(by_key.items(), key=lambda pair: not pair[1].is_active):
        is_new = not previous.is_in_last_digest(key) if warning.is_active else key not in previous.seen
        note = ("new" if is_new else "unchanged") if warning.is_active else "transient"
        evidence = "" if warning.is_self_explanatory else f"{warning.check} warns ({note}): {warning.message}"
        text = f"{warning.check} ({note}): {_get_first_line(warning.message)}"
        yield DigestItem(DigestTopic.WARNINGS, text, is_new, key, evidence)


def iter_log_items(repeats: Iterable[PatternRepeatCount], previous: DigestState) -> Iterator[DigestItem]:
    """Yield log items. A recurring error is always new, a warning once, and a system log count never."""
    for repeat in repeats:
        pattern = repeat.pattern
        if pattern.muted or pattern.last_seen <= previous.until:
            continue
        count_text, record = format_count(repeat.count, "time"), _get_first_line(pattern.sample)
        if pattern.system:
            yield DigestItem(DigestTopic.LOGS, f"{repeat.check}, {count_text}: {record}")
        elif pattern.level >= LogLevel.ERROR and pattern.reason is not NotifyReason.WARNING:
            is_unsent = pattern.reason is NotifyReason.FLOOD and not pattern.notified_at
            count_text = (
                f"{count_text}, not notified" if is_unsent else format_count(repeat.count, "more time")
            )
            text = f"{repeat.check}, {count_text}: {record}"
            yield DigestItem(DigestTopic.LOGS, text, is_new=True)
        else:
            key = _hash_key("log", repeat.check, pattern.id)
            is_new = key not in previous.seen
            text = f"{repeat.check}{' (new)' * is_new}, {count_text}: {record}"
            evidence = f"{repeat.check} logged {count_text}: {pattern.sample}"
            yield DigestItem(DigestTopic.LOGS, text, is_new, key, evidence)


def iter_anomaly_items(anomalies: Iterable[Event]) -> Iterator[DigestItem]:
    """Yield the latest anomaly of each metric, newest first. An anomaly alone triggers no digest."""
    latest = {(event.subjects[0], event.data["metric"]): event for event in anomalies}
    for event in sorted(latest.values(), key=lambda event: (event.data["kind"] != "growth", -event.id)):
        yield DigestItem(DigestTopic.ANOMALIES, f"{event.subjects[0]}: {event.text}")


def iter_disk_items(
    state: CheckState, baseline: Mapping[str, float], previous: DigestState
) -> Iterator[DigestItem]:
    """Yield the mounts whose free space differs from `baseline` by 1%, or that are forecast to fill."""
    mounts: list[dict[str, Any]] = state.reading.data.get("mounts", [])
    for mount in mounts:
        free, hours = mount["gb_free"], mount.get("hours_to_full")
        change = free - baseline.get(f"gb_free {mount['mount']}", free)
        has_changed = abs(change) >= max(mount["gb_total"] / 100, 0.1)
        if not has_changed and hours is None:
            continue
        text = f"{state.name}: {mount['mount']} is {mount['percent_used']}% full, {free:,.1f} GB free"
        text += f" ({change:+,.1f} GB)" * has_changed
        if hours is None:
            yield DigestItem(DigestTopic.DISKS, text)
            continue
        threshold = next((threshold for threshold in FORECAST_THRESHOLDS if hours * HOUR <= threshold), None)
        key = _hash_key("disk", state.name, f"{mount['mount']} {threshold}") if threshold else ""
        text += f", full in about {format_duration(hours * HOUR)}"
        yield DigestItem(DigestTopic.DISKS, text, bool(key) and key not in previous.seen, key)


def iter_task_items(state: CheckState, previous: DigestState) -> Iterator[DigestItem]:
    """Yield the open tasks. A task is new once, when it becomes overdue."""
    data = state.reading.data
    overdue: list[str] = data.get("overdue_tasks", [])
    for task in overdue:
        key = _hash_key("task", state.name, task)
        yield DigestItem(DigestTopic.TASKS, f"Overdue: {task}", not previous.is_in_last_digest(key), key)
    task_titles = [*overdue, *(task for task in data.get("open_tasks", []) if task not in overdue)]
    yield from (DigestItem(DigestTopic.TASKS, task) for task in task_titles[len(overdue) :])
    if (omitted_count := data.get("open", 0) - len(task_titles)) > 0:
        yield DigestItem(DigestTopic.TASKS, f"{state.name}: {format_count(omitted_count, 'other open task')}")


def _hash_key(*parts: str) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]


def _mask_numbers(message: str) -> str:
    return re.sub(r"\d+(?:[.,:]\d+)*", "N", _get_first_line(message))


def _get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _filter_since(times: Mapping[str, datetime], start: datetime) -> dict[str, datetime]:
    return {key: timestamp for key, timestamp in times.items() if timestamp >= start}

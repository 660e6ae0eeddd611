"""Selects and groups the checks of the overview, and words its headline."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ..models.common.text import format_count
from ..models.deployment_names import PULSE
from ..tasks.operations.checks import CheckSummary
from ..tasks.operations.status import StatusSnapshot

PAGE_SIZE = 100
FILTERS = {
    "failing": ("critical", "error", "unknown"),
    "warning": ("warn",),
    "no data": ("stale", "pending"),
    "maintenance": ("maintenance",),
    "ok": ("ok",),
}
"""The conditions that each filter selects."""


class Headline(NamedTuple):
    condition: str
    text: str
    detail: str = ""


def build_headline(status: StatusSnapshot, checks: Sequence[CheckSummary]) -> Headline:
    """Return the one line that says whether anything is wrong. `checks` are sorted worst first."""
    counts = count_by_filter(checks)
    tally = " · ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if not status.is_running:
        return Headline("stale", "Pulse is stopped", "No check is running. Start it with pulse up.")
    if PULSE in status.paused:
        return Headline("stale", "Checks are paused", "Resume them with pulse resume.")
    if not checks:
        return Headline("pending", "No checks are configured")
    if failing := [check for check in checks if check.is_failing]:
        subject = failing[0].name if len(failing) == 1 else format_count(len(failing), "check")
        return Headline(
            failing[0].condition, f"{subject} {'is' if len(failing) == 1 else 'are'} failing", tally
        )
    if stale_count := sum(check.condition == "stale" for check in checks):
        return Headline("stale", f"No current data from {format_count(stale_count, 'check')}", tally)
    if any(channel.error for channel in status.channels.values()):
        return Headline("error", "Notifications are not being delivered", tally)
    if open_count := sum(bool(check.incident) and check.condition != "maintenance" for check in checks):
        return Headline("warn", f"{format_count(open_count, 'incident')} still open", tally)
    if counts["warning"]:
        return Headline("warn", f"Nothing is failing; {format_count(counts['warning'], 'warning')}", tally)
    if counts["ok"] < len(checks):
        return Headline("pending", "Nothing is failing so far", tally)
    return Headline("ok", "All checks are passing", format_count(len(checks), "check"))


def count_by_filter(checks: Sequence[CheckSummary]) -> dict[str, int]:
    counts = Counter(check.condition for check in checks)
    return {name: sum(counts[condition] for condition in conditions) for name, conditions in FILTERS.items()}


def search_checks(checks: Sequence[CheckSummary], query: str) -> list[CheckSummary]:
    """Return the checks that have every word of `query` in their name, service, type or reading."""
    words = query.casefold().split()

    def is_match(check: CheckSummary) -> bool:
        text = (
            f"{check.name} {check.service} {check.type} {check.state.reading.headline if check.state else ''}"
        )
        return all(word in text.casefold() for word in words)

    return list(filter(is_match, checks)) if words else list(checks)


def group_page(checks: Sequence[CheckSummary], page: int) -> dict[str, list[CheckSummary]]:
    """Return one page of `checks` by service, worst first.

    Checks that are not healthy fill the first pages, so that a large healthy service cannot hide a failure.
    """
    healthy = sorted(
        (check for check in checks if check.condition == "ok"), key=lambda check: check.service.casefold()
    )
    ordered = list(chain((check for check in checks if check.condition != "ok"), healthy))
    groups: dict[str, list[CheckSummary]] = {}
    for check in ordered[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]:
        groups.setdefault(check.service, []).append(check)
    return groups

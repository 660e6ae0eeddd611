"""Recommends a setting for a noisy check. Settings that suppress the least are tried first."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from ...models.alerts.alert import Alert
from ...models.common.text import format_count, truncate_text
from ...models.common.times import DAY, HOUR, MINUTE, SECOND, format_duration
from ...models.incidents.incident import Incident, Transition
from ..checks import Check
from ..checks.types.cpu import CpuCheck
from ..checks.types.disk import DiskCheck
from ..checks.types.file import FileCheck
from ..checks.types.http import HttpCheck
from ..checks.types.memory import MemoryCheck
from ..checks.types.ping import PingCheck
from ..config.resolved_config import ResolvedConfig

MIN_FAILURE_SHARE = 0.8
"""The fraction of a check's failures that a recommendation must explain."""
CORRELATION_WINDOW = 2 * MINUTE
MAX_MAINTENANCE_WINDOW, WINDOW_MARGIN = 2 * HOUR, 5 * MINUTE


class FailureInterval(NamedTuple):
    """The interval from a failure alert to the recovery alert."""

    first_alert: Alert
    end: datetime | None = None

    @property
    def start(self) -> datetime:
        return self.first_alert.raised_at


class Recommendation(NamedTuple):
    proposal: str
    setting: str


@dataclass(frozen=True)
class CheckHistory:
    name: str
    alerts: Sequence[Alert]
    incident: Incident | None
    """The check's latest incident."""

    @cached_property
    def failures(self) -> list[FailureInterval]:
        intervals: list[FailureInterval] = []
        for alert in self.alerts:
            is_failing = bool(intervals) and intervals[-1].end is None
            if alert.starts_failure or (alert.transition is Transition.FLAPPING and not is_failing):
                intervals.append(FailureInterval(alert))
            elif alert.transition is Transition.RECOVERED and is_failing:
                intervals[-1] = intervals[-1]._replace(end=alert.raised_at)
        return intervals

    @property
    def is_unacknowledged(self) -> bool:
        return bool(self.incident and self.incident.is_open and not self.incident.acked_at)


def build_recommendation(
    history: CheckHistory, histories: Mapping[str, CheckHistory], setup: ResolvedConfig
) -> Recommendation:
    name = history.name
    if module := setup.modules.get(name):
        cooldown = _format_toml_duration(max(4 * module.cooldown, HOUR))
        proposal = "Mark unneeded alerts as noise, or raise its cooldown:"
        return Recommendation(proposal, _format_toml_table("modules", name, cooldown=cooldown))
    is_mostly_repeats = len(history.failures) * 4 < len(history.alerts)
    if is_mostly_repeats and (recommendation := _propose_muting(history, setup)):
        return recommendation
    return (
        _propose_dependency(history, histories, setup)
        or _propose_maintenance_window(history, setup)
        or _propose_threshold(history, setup.checks[name])
        or Recommendation(
            "No threshold explains them. Fix the cause or, if it is not urgent, report it only in digests:",
            _format_toml_table("checks", name, severity="warn"),
        )
    )


def _propose_muting(history: CheckHistory, setup: ResolvedConfig) -> Recommendation | None:
    name = shlex.quote(history.name)
    if patterns := Counter(alert.part for alert in history.alerts if alert.part and not alert.incident_id):
        pattern, alert_count = patterns.most_common(1)[0]
        sample = next(alert.quote or alert.summary for alert in history.alerts if alert.part == pattern)
        first_line = truncate_text(sample.partition("\n")[0], 100)
        proposal = f'"{first_line}" raised {alert_count:,} of them. Mute it:'
        return Recommendation(proposal, f"pulse mute {name} {pattern}")
    for task in setup.conditional_tasks:
        if 2 * sum(alert.key.startswith(f"task/{task}/") for alert in history.alerts) > len(history.alerts):
            proposal = f"Most come from the condition tasks.{task}.when. Tighten it, and until then:"
            return Recommendation(proposal, f"pulse snooze {name} 7d")
    if history.is_unacknowledged:
        return Recommendation("They are reminders of one open incident. Acknowledge it:", f"pulse ack {name}")
    return None


def _propose_dependency(
    history: CheckHistory, histories: Mapping[str, CheckHistory], setup: ResolvedConfig
) -> Recommendation | None:
    parents = setup.checks[history.name].depends_on
    for other in histories.values():
        is_first = other.failures and history.failures and _get_sort_key(other) < _get_sort_key(history)
        if not is_first or other.name in parents or _has_dependency(setup, other.name, history.name):
            continue
        shared_count = sum(
            any(abs(failure.start - parent.start) <= CORRELATION_WINDOW for parent in other.failures)
            for failure in history.failures
        )
        if shared_count >= MIN_FAILURE_SHARE * len(history.failures):
            text = f"It failed together with {other.name} {format_count(shared_count, 'time')}."
            setting = _format_toml_table("checks", history.name, depends_on=[*parents, other.name])
            return Recommendation(f"{text} If that is the cause:", setting)
    return None


def _get_sort_key(history: CheckHistory) -> tuple[datetime, str]:
    """Return a key for a strict order, so that the proposed dependencies form no cycle."""
    return history.failures[0].start, history.name


def _has_dependency(setup: ResolvedConfig, name: str, parent: str) -> bool:
    parents = setup.checks[name].depends_on
    return parent in parents or any(_has_dependency(setup, other, parent) for other in parents)


def _propose_maintenance_window(history: CheckHistory, setup: ResolvedConfig) -> Recommendation | None:
    zone = setup.config.timezone
    ended = [(row.start.astimezone(zone), row.end - row.start) for row in history.failures if row.end]
    for window_start, _ in ended:
        # Use wall-clock time modulo one day, since a nightly job can span midnight.
        ends = [((start - window_start) % DAY + length, start.date()) for start, length in ended]
        covered = [(end, day) for end, day in ends if end <= MAX_MAINTENANCE_WINDOW]
        day_count = len({day for _, day in covered})
        if len(covered) >= MIN_FAILURE_SHARE * len(history.failures) and day_count >= 3:
            start = f"{window_start - WINDOW_MARGIN:%H:%M}"
            end = f"{window_start + max(covered)[0] + WINDOW_MARGIN:%H:%M}"
            name = history.name + "-again" * (history.name in setup.config.maintenance)
            window = _format_toml_table("maintenance", name, start=start, end=end, checks=[history.name])
            text = f"{len(covered)} of them started and ended between {start} and {end}. If that is expected:"
            return Recommendation(text, window)
    return None


def _propose_threshold(history: CheckHistory, check: Check) -> Recommendation | None:
    causes = Counter(failure.first_alert.cause for failure in history.failures)
    if not causes or (top_cause := causes.most_common(1)[0])[1] < MIN_FAILURE_SHARE * len(history.failures):
        return None
    cause = top_cause[0]
    duration = max((failure.end - failure.start for failure in history.failures if failure.end), default=None)
    if not duration or not (settings := _compute_limits(check, cause, history.alerts, duration)):
        return None
    proposal = f"The cause was {cause}, for at most {format_duration(duration)}. If that is normal:"
    return Recommendation(proposal, _format_toml_table("checks", history.name, **settings))


def _compute_limits(
    check: Check, cause: str, alerts: Sequence[Alert], max_duration: timedelta
) -> dict[str, object]:
    def extract_numbers(pattern: str) -> list[float]:
        matches = (number for alert in alerts for number in re.findall(pattern, alert.summary))
        return [float(number.replace(",", "")) for number in matches]

    match check, cause:
        case CpuCheck(), "busy CPU":
            return {"window": _format_toml_duration(2 * (max_duration + (check.window or check.every)))}
        case MemoryCheck(), "low memory" if (
            lowest := min(extract_numbers(r"([\d.]+)% of memory"), default=0)
        ) > 1:
            limit = math.ceil(lowest) - 1
            return {"error_below": limit} if (check.critical_below or 0) < limit < check.error_below else {}
        case DiskCheck(), _ if highest := max(extract_numbers(r"is (\d+)% full"), default=0):
            return {"error": int(highest) + 1} if check.error < highest + 1 < check.critical else {}
        case HttpCheck(), "slow" if slowest := max(extract_numbers(r"took ([\d,]+) ms"), default=0):
            return {"max_latency": _format_toml_duration(1.5 * slowest / 1000 * SECOND)}
        case PingCheck(), "late":
            return {"grace": _format_toml_duration(check.grace_period + max_duration)}
        case FileCheck(max_age=timedelta() as age), "too old":
            return {"max_age": _format_toml_duration(age + max_duration)}
        case _, "timeout":
            return {"timeout": _format_toml_duration(3 * check.timeout)}
        case _:
            return {}


def _format_toml_duration(duration: timedelta) -> str:
    """Round `duration` up, and format it in the configuration's syntax."""
    if duration >= 3 * HOUR:
        return f"{math.ceil(duration / HOUR)}h"
    return (
        f"{math.ceil(duration / MINUTE)}m" if duration >= 2 * MINUTE else f"{math.ceil(duration / SECOND)}s"
    )


def _format_toml_table(section: str, name: str, /, **settings: object) -> str:
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
    lines = (f"{setting} = {json.dumps(value, ensure_ascii=False)}" for setting, value in settings.items())
    return "\n".join([f"[{section}.{key}]", *lines])

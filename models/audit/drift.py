"""Detects collectors that have become empty, slow or stale, compared with their own history."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby, pairwise, takewhile
from statistics import median

from ..briefing.windows import CollectionRecord, CollectionResult
from ..common.text import format_count, truncate_text
from ..common.times import DAY, format_duration
from .report import AuditFinding, AuditTopic

MIN_DAYS = 3
"""Longer than a weekend, which is not drift. It is also the minimum length of a baseline."""
MIN_UNCHANGED_DAYS = 7
STALE_AFTER = 7 * DAY
SLOWDOWN_FACTOR, MIN_SLOWDOWN_S = 3, 2.0

type Runs = Sequence[CollectionRecord]


def detect_drift(
    name: str, runs: Runs, now: datetime, *, is_paused: bool, is_blocked: bool
) -> Iterator[AuditFinding]:
    """`runs` is oldest first; each day's last success counts. `is_blocked` means that the breaker is open."""
    daily = list({run.day: run for run in runs if run.result is CollectionResult.OK}.values())
    if runs and not is_paused and (stale := _detect_stale(runs, now, is_blocked=is_blocked)):
        results = {"stale": stale}
    else:
        detectors = {"empty": _detect_empty, "slow": _detect_slow, "frozen": _detect_unchanged}
        results = {kind: result for kind, detect in detectors.items() if (result := detect(daily))}
    for kind, (text, proposal) in results.items():
        yield AuditFinding(
            topic=AuditTopic.SOURCES, subject=name, fingerprint=kind, text=text, proposal=proposal
        )


def _detect_stale(runs: Runs, now: datetime, *, is_blocked: bool) -> tuple[str, str] | None:
    last, failed = runs[-1], _get_trailing_runs(runs, lambda run: run.result is not CollectionResult.OK)
    if len({run.day for run in failed}) >= MIN_DAYS:
        cause = truncate_text(last.cause, 200).rstrip(".") or last.result
        proposal = "Fix or remove it, then reset its breaker." if is_blocked else "Fix or remove it."
        return f"It is stale: no run has succeeded since {failed[-1].day} ({cause}).", proposal
    if now - last.started_at >= STALE_AFTER:
        return f"It is stale: it last ran on {last.day}.", "See `pulse why briefing`."
    return None


def _detect_empty(daily: Runs) -> tuple[str, str] | None:
    streak = len(_get_trailing_runs(daily, lambda run: not run.found))
    earlier = daily[: len(daily) - streak]
    gaps = [len(list(gap)) for is_empty, gap in groupby(earlier, lambda run: not run.found) if is_empty]
    counts = [run.found for run in earlier if run.found]
    if streak < MIN_DAYS or len(counts) < MIN_DAYS or streak <= max(gaps, default=0):
        return None
    typical = format_count(round(median(counts)), "item")
    text = f"It has been empty for {streak} days, and used to return about {typical}."
    return text, "Check whether its folder, filter or account has changed."


def _detect_slow(daily: Runs) -> tuple[str, str] | None:
    if len(daily) < 2 * MIN_DAYS:
        return None
    seconds = [run.seconds for run in daily]
    baseline_s, recent_s = median(seconds[: len(daily) // 2]), median(seconds[-MIN_DAYS:])
    if recent_s < max(SLOWDOWN_FACTOR * baseline_s, baseline_s + MIN_SLOWDOWN_S):
        return None
    recent, baseline = (format_duration(timedelta(seconds=value)) for value in (recent_s, baseline_s))
    return f"It is slow: a run takes {recent}, up from {baseline}.", "Narrow its scope before it times out."


def _detect_unchanged(daily: Runs) -> tuple[str, str] | None:
    """Report only a source that used to change on most days, since a task list can legitimately be static."""
    streak = len(_get_trailing_runs(daily, lambda run: run.found > 0 and run.digest == daily[-1].digest))
    changes = [a.digest != b.digest for a, b in pairwise(daily[: len(daily) - streak + 1])]
    if streak < MIN_UNCHANGED_DAYS or sum(changes) < max(MIN_DAYS, len(changes) / 2):
        return None
    text = f"It is stale: it has returned the same items for {streak} days, and they used to change."
    return text, "Check whether its upstream source has stopped updating."


def _get_trailing_runs(runs: Runs, predicate: Callable[[CollectionRecord], bool]) -> Runs:
    """Return the trailing runs that match `predicate`, newest first."""
    return list(takewhile(predicate, reversed(runs)))

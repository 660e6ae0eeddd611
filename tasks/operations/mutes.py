"""Muting and unmuting log patterns."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from ...models.common.base import PulseError
from ...models.common.text import format_count, truncate_text
from ...models.logs.patterns import LogPattern
from ...models.notifications.buttons import LogPatternRef
from ...store import Db, alerts, events, logs
from ..runtime.context import Runtime
from .incidents import resolve_target

MAX_PATTERNS_SEARCHED = 2000
MAX_CANDIDATES_SHOWN = 8

_STRAIGHT_QUOTES = str.maketrans("‘’‚“”„", "'''\"\"\"")  # noqa: RUF001


def mute_pattern(runtime: Runtime, name: str, query: str, *, now: datetime, by: str = "") -> str:
    with runtime.store.write_transaction() as db:
        return set_muted(
            db, find_pattern(db, resolve_target(db, runtime, name).check, query), True, now=now, by=by
        )


def unmute_patterns(
    runtime: Runtime, name: str | None, query: str, *, now: datetime, by: str = ""
) -> list[str]:
    with runtime.store.write_transaction() as db:
        return [set_muted(db, target, False, now=now, by=by) for target in find_muted(db, name, query)]


def list_muted_patterns(runtime: Runtime) -> list[tuple[str, LogPattern]]:
    """Return each muted pattern with the name of its check."""
    with runtime.store.read_transaction() as db:
        return logs.list_muted(db)


def set_muted(db: Db, target: LogPatternRef, muted: bool, *, now: datetime, by: str = "") -> str:
    check, actor_suffix = target.check, by and f" by {by}"
    if not (pattern := logs.get_patterns(db, check, [target.pattern_id]).get(target.pattern_id)):
        return f"That log pattern of {check} has expired."
    if pattern.muted == muted:
        return f"Already {'muted' if muted else 'unmuted'} in {check}: {_get_first_line(pattern)}"
    logs.set_muted(db, check, pattern.id, muted)
    if muted:
        alert_ids = [alert.id for alert in alerts.list_pending(db) if (alert.check, alert.part) == target]
        alerts.mark_processed(db, alert_ids, now, "it was muted")
        text = f"Muted{actor_suffix} in {check} (still counted, never notified): {_get_first_line(pattern)}"
    else:
        text = f"Unmuted{actor_suffix} in {check}: {_get_first_line(pattern)}"
    events.add_event(db, "log.muted" if muted else "log.unmuted", check, text, now, kind=pattern.id, by=by)
    return text


def find_pattern(db: Db, check: str, query: str) -> LogPatternRef:
    """Return the one pattern that matches `query`, text or an id. With no `query`, the last one notified."""
    if query in logs.get_patterns(db, check, [query]):
        return LogPatternRef(check, query)
    patterns = logs.list_patterns(db, check, MAX_PATTERNS_SEARCHED)
    notified = [(pattern.notified_at, pattern.id) for pattern in patterns if pattern.notified_at]
    if not patterns or not (query or notified):
        raise PulseError(f"no log pattern of {check} has been notified; to silence a check, snooze it")
    if not query:
        return LogPatternRef(check, max(notified)[1])
    matches = [pattern for pattern in patterns if _matches_pattern(pattern, query)]
    if not matches:
        raise PulseError(f"no log pattern of {check} matches {query!r}")
    if len(matches) > 1:
        raise _build_ambiguity_error((check, pattern) for pattern in matches)
    return LogPatternRef(check, matches[0].id)


def find_muted(db: Db, check: str | None, query: str) -> list[LogPatternRef]:
    """Return the muted patterns that match `query`. With no `check`, exactly one must match."""
    muted = logs.list_muted(db)
    matches = [
        (name, item) for name, item in muted if check in (None, name) and _matches_pattern(item, query)
    ]
    if not matches:
        raise PulseError(f"nothing{query and f' like {query!r}'} is muted{f' in {check}' if check else ''}")
    if len(matches) > 1 and not check:
        raise _build_ambiguity_error(matches)
    return [LogPatternRef(name, pattern.id) for name, pattern in matches]


def matches_query(db: Db, target: LogPatternRef, query: str) -> bool:
    patterns = logs.get_patterns(db, target.check, [target.pattern_id])
    return any(_matches_pattern(pattern, query) for pattern in patterns.values())


def format_muted_list(muted: Sequence[tuple[str, LogPattern]]) -> list[str]:
    lines = [f"{_format_label(check, item)} ({format_count(item.count, 'time')})" for check, item in muted]
    return [f"Muted: {format_count(len(lines), 'log pattern')}.", *lines] if lines else ["Nothing is muted."]


def _matches_pattern(pattern: LogPattern, query: str) -> bool:
    return query == pattern.id or _normalize_text(query) in _normalize_text(pattern.sample)


def _normalize_text(text: str) -> str:
    """Normalize as the chat parser does: case, whitespace and typographic quotes."""
    return " ".join(text.casefold().translate(_STRAIGHT_QUOTES).split())


def _build_ambiguity_error(candidates: Iterable[tuple[str, LogPattern]]) -> PulseError:
    lines = [_format_label(check, pattern) for check, pattern in candidates]
    heading = f"{len(lines):,} log patterns match; specify one by its check and id:"
    return PulseError("\n".join([heading, *lines[:MAX_CANDIDATES_SHOWN]]))


def _format_label(check: str, pattern: LogPattern) -> str:
    return f"{check} {pattern.id}: {_get_first_line(pattern)}"


def _get_first_line(pattern: LogPattern) -> str:
    return truncate_text(pattern.headline, 200)

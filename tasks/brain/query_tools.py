"""The LLM tools that read logs, metrics, changes and events. They accept check names, never a path."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo

from ...models.changes import ChangeKind
from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.text import truncate_text
from ...models.common.times import DAY, HOUR, format_duration, get_utc_now, parse_time_or_age
from ...models.intake.settings import EXTERNAL_TYPE
from ...store import changes, events
from ...store.checks import states
from ..checks import Check
from ..queries.metrics import read_metric_points
from ..runtime.context import Runtime
from ..tools.tool import MAX_OUTPUT_LENGTH, Tool, build_input_schema
from .history_normalization import build_normalizer, normalize_metric_history
lazy from ..checks.types.log import LogCheck
lazy from ..logs.search import LogQuery
lazy from ..queries.logs import search_logs

MAX_POINTS, MAX_METRICS, MAX_EVENTS = 30, 8, 40

_CHECK = {"check": {"type": "string", "maxLength": 100}}
TIME_PARAMETER = {"type": "string", "description": "A local ISO time, or an age like 15m.", "maxLength": 40}
_PERIOD = {"since": TIME_PARAMETER, "until": TIME_PARAMETER}
_TEXT = {"type": "string", "maxLength": 200}
_EVENT_PREFIXES = (
    "alert.",
    "anomaly.",
    "change.",
    "check.",
    "config.",
    "incident.",
    "log.",
    "watch.",
)
"""Other events are about chat, mail, notes or delivery, and are no evidence about a failure."""
_OMITTED_NOTE = "(earlier entries are omitted)"


def build_query_tools(runtime: Runtime, only: Mapping[str, Check] | None = None) -> list[Tool]:
    """Return the tools for the checks in `only`, or for all. A user's tool of the same name replaces one."""
    return [tool for tool in define_query_tools(runtime, only) if tool.name not in runtime.config.tools]


def define_query_tools(runtime: Runtime, only: Mapping[str, Check] | None = None) -> list[Tool]:
    queries = _Queries(runtime, only)
    tools = [
        Tool(
            "metric_history",
            "A check's metrics in finer steps than check_history. Default: the last hour.",
            build_input_schema(_CHECK, {"metric": _TEXT, **_PERIOD}),
            queries.get_metric_history,
            normalize_result=build_normalizer(normalize_metric_history, runtime.resolved.checks),
        ),
        Tool(
            "list_changes",
            "Deploys, config diffs, restarts, reboots and package upgrades. Default: the last day.",
            build_input_schema({}, _CHECK | _PERIOD),
            queries.list_changes,
        ),
        Tool(
            "list_events",
            "Pulse's event log. `type` is a prefix, like alert. Default: the last hour.",
            build_input_schema({}, {**_CHECK, "type": _TEXT, **_PERIOD}),
            queries.list_events,
        ),
    ]
    if queries.log_names:
        description = (
            "The last lines of a log, at every level. `text` filters by plain text; omit it to tail. "
            f"For the checks: {truncate_text(', '.join(queries.log_names), 400)}."
        )
        limit = {"type": "integer", "minimum": 1, "maximum": 100}
        schema = build_input_schema(_CHECK, {"text": _TEXT, **_PERIOD, "limit": limit})
        tools.append(Tool("search_logs", description, schema, queries.search_logs))
    return tools


class _Queries:
    def __init__(self, runtime: Runtime, only: Mapping[str, Check] | None) -> None:
        self._runtime, self._only, self._zone = runtime, only, runtime.config.timezone
        # System log records that are only counted must not reach the LLM.
        self.log_names = [
            name
            for name, check in (runtime.resolved.checks if only is None else only).items()
            if check.raises_own_alerts
            and isinstance(check, LogCheck)
            and not check.system
            and runtime.is_local("checks", name)
        ]

    def search_logs(
        self, check: str, text: str = "", since: str = "", until: str = "", limit: int = 30
    ) -> str:
        require_check_name(check, self.log_names)
        query = LogQuery(
            get_utc_now(),
            self._zone,
            text,
            parse_time(since, self._zone),
            parse_time(until, self._zone),
            limit,
        )
        result = search_logs(self._runtime, check, query)
        notes = [truncate_text(error, 200) for error in result.errors[:2]]
        notes += ["Only a part was searched; narrow `since` and `until`."] if result.is_partial else []
        max_length = (MAX_OUTPUT_LENGTH - 500) // max(len(result.lines), 1)
        blocks = [
            f"{source}:\n{_join_newest(lines, max_length - len(source))}"
            for source, lines in result.lines.items()
        ]
        return "\n".join([*notes, *(blocks or ["No line matches."])])

    def get_metric_history(self, check: str, metric: str = "", since: str = "", until: str = "") -> str:
        self._require_check(check)
        start, end = self._parse_period(since, until, HOUR)
        with self._runtime.store.read_transaction() as db:
            step, points = read_metric_points(db, check, start, end, get_utc_now(), MAX_POINTS)
        names = list(dict.fromkeys(name for point in points for name in point.metrics))
        if not names:
            return "No metrics are stored for this period."
        if metric and metric not in names:
            raise PulseError(f"The check has no metric {metric!r}{format_suggestion(metric, names)}")
        shown = [metric] if metric else names[:MAX_METRICS]
        rows = [
            ",".join(
                [
                    self._format_time(point.start),
                    *(f"{point.metrics[name]:.6g}" if name in point.metrics else "" for name in shown),
                ]
            )
            for point in points
        ]
        others = [] if metric else names[MAX_METRICS:]
        footer = [f"Other metrics: {', '.join(others)}"] if others else []
        return "\n".join([f"Means over {format_duration(step)}:", ",".join(["time", *shown]), *rows, *footer])

    def list_changes(self, check: str = "", since: str = "", until: str = "") -> str:
        if check:
            self._require_check(check)
        start, end = self._parse_period(since, until, DAY)
        with self._runtime.store.read_transaction() as db:
            recent = changes.list_changes(db, start, end, [check] if check else self._only)
        entries = [
            f"{self._format_time(change.time)} {change.kind}: {change.summary}\n{change.detail}".rstrip()
            for change in recent
            if self._only is None
            or change.kind in (ChangeKind.REBOOT, ChangeKind.PACKAGE)
            or self._is_visible(change.checks, f"{change.summary} {change.detail}")
        ]
        return _join_newest(entries, MAX_OUTPUT_LENGTH) or "No change was recorded in this period."

    def list_events(self, check: str = "", type: str = "", since: str = "", until: str = "") -> str:
        if check:
            self._require_check(check)
        start, end = self._parse_period(since, until, HOUR)
        with self._runtime.store.read_transaction() as db:
            recent = events.find_events(
                db,
                types=[type] if type else (),
                about=check or None,
                since=start,
                until=end,
                last=10 * MAX_EVENTS,
            )
        entries = [
            f"{self._format_time(event.time)} {event.type} "
            + truncate_text(f"[{', '.join(event.subjects[:5])}] {event.text}", 300)
            for event in recent
            if event.type.startswith(_EVENT_PREFIXES) and self._is_visible(event.subjects, event.text)
        ]
        return _join_newest(entries[-MAX_EVENTS:], MAX_OUTPUT_LENGTH) or "No event matches."

    def _list_check_names(self) -> list[str]:
        with self._runtime.store.read_transaction() as db:
            return [*self._runtime.resolved.checks, *states.list_names(db, EXTERNAL_TYPE)]

    def _require_check(self, name: str) -> None:
        require_check_name(name, self._list_check_names() if self._only is None else self._only)

    def _is_visible(self, subjects: Collection[str], text: str) -> bool:
        """Return whether an entry is only about visible checks, and names no other."""
        if self._only is None:
            return True
        if not subjects or any(subject not in self._only for subject in subjects):
            return False
        return not any(
            name in text and re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)
            for name in self._list_check_names()
            if name not in self._only
        )

    def _parse_period(self, since: str, until: str, default: timedelta) -> tuple[datetime, datetime]:
        end = parse_time(until, self._zone) or get_utc_now()
        start = parse_time(since, self._zone) or end - default
        if start >= end:
            raise PulseError("`since` must be before `until`")
        return start, end

    def _format_time(self, time: datetime) -> str:
        return f"{time.astimezone(self._zone):%Y-%m-%d %H:%M:%S}"


def parse_time(text: str, zone: tzinfo) -> datetime | None:
    """Parse an argument with the schema `TIME_PARAMETER`. Return None if it is empty."""
    try:
        return parse_time_or_age(text, zone) if text else None
    except ValueError:
        raise PulseError(f"expected a time like 2027-01-31 08:00, or an age like 15m, not {text!r}") from None


def require_check_name(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise PulseError(f"This tool has no check {name!r}{format_suggestion(name, known)}")


def _join_newest(entries: Sequence[str], max_length: int) -> str:
    """Join as many of the last `entries` as fit in `max_length`."""
    kept: list[str] = []
    length = len(_OMITTED_NOTE) + 2
    for entry in reversed(entries):
        length += len(entry) + 1
        if length > max_length:
            kept.append(_OMITTED_NOTE)
            break
        kept.append(entry)
    return "\n".join(reversed(kept))

"""Parses items from a program's output or a function's result, accepting common tools' field names."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from itertools import pairwise
from typing import Any, cast, get_args

from ..common.base import PulseError
from ..common.checkboxes import iter_checkboxes, parse_deadline
from ..common.date_parser import AmbiguousDateError, parse_date_or_datetime
from ..common.masking import mask_prefix
from ..common.text import truncate_text
from ..common.times import DAY, to_aware_datetime
from .items import BriefingItem, ItemKind, Priority, compute_id

MAX_LINE_LENGTH = 5000

_TITLE_KEYS = ("title", "subject", "summary", "name", "content", "text", "description")
_ID_KEYS = ("uuid", "uid", "id", "key", "number")  # Taskwarrior renumbers its `id` as tasks are done
_CLOSED_STATUSES = {
    *("done", "completed", "closed", "resolved", "merged", "cancelled", "canceled", "deleted"),
    *("recurring", "waiting"),  # Taskwarrior's templates, and its tasks that are hidden until later
}
_PRIORITIES: dict[str, Priority] = {
    **dict.fromkeys(("l", "low", "lowest"), "low"),
    **dict.fromkeys(("h", "high"), "high"),
    **dict.fromkeys(("highest", "urgent", "critical"), "urgent"),
}
_TRUE_VALUES = ("true", "yes", "1")  # SQLite and spreadsheets have no booleans
_JSON_START = re.compile(r'\[\s*(?:[{"]|\[\s*["{\[]|\]\s*\Z|\Z)|\{\s*["}]|null\Z')
_JSON_LINE = re.compile(r'(?:\[\s*)?\{\s*"|[\[{]\s*$')
_VALUE_SEPARATOR = re.compile(r"[\s,]*")
# A heading, a thematic break or heading underline, a table's delimiter row, a code fence, or a comment.
_MARKDOWN_STRUCTURE = re.compile(r"#{1,6}(?:\s.*)?|[-=*_|:+\s]{3,}|(?:```|~~~)[\w`~]*|<!--.*-->")
_BULLET = re.compile(r"^[-*+•]\s+")
_ERROR_KEYS = ("error", "errors", "errormessage", "errormessages")
_NEXT_PAGE_KEYS = ("hasmore", "incompleteresults", "next", "nextcursor", "nextpagetoken", "@odata.nextlink")
_ENTRY_LIST_KEYS = ("items", "tasks", "events", "results", "entries")


@dataclass(frozen=True)
class _OutputWarning:
    """A warning about the whole output, passed among its entries."""

    text: str


def parse_entries(output: str) -> list[object]:
    """Parse JSON, or one entry per line. Invalid JSON is an error, since its lines would look like items."""
    output = output.strip()
    if not _JSON_START.match(output):
        lines = output.splitlines()
        if any(map(_JSON_LINE.match, lines)):
            first_line = truncate_text(mask_prefix(lines[0], 80), 80)
            raise PulseError(f"the output contains JSON, but starts with {first_line!r}")
        return list(_clear_markdown_structure(lines))
    decoder, position = json.JSONDecoder(), 0
    entries: list[object] = []
    while position < len(output):  # `jq` and paging tools print one value after another
        try:
            value, position = decoder.raw_decode(output, position)
        except (ValueError, RecursionError) as error:
            raise PulseError(f"the output is invalid JSON: {error}") from None
        position = cast(re.Match[str], _VALUE_SEPARATOR.match(output, position)).end()
        entries += extract_entries(value, is_last_page=position == len(output))
    return entries


def _clear_markdown_structure(lines: list[str]) -> Iterator[str]:
    """Replace each line that is not content with an empty one, so that entry numbers stay line numbers."""
    for line, next_line in pairwise([*map(str.strip, lines), ""]):
        # A shorter underline may be a separator after an item.
        is_underlined = len(next_line) >= len(line) and set(next_line) in ({"="}, {"-"})
        is_heading = is_underlined and not _BULLET.match(line)
        yield "" if is_heading or _MARKDOWN_STRUCTURE.fullmatch(line) else line


def extract_entries(value: object, *, is_last_page: bool = True) -> Iterable[object]:
    """Return a list unchanged, the only list in a wrapper such as `{"items": […]}`, or a single entry."""
    if isinstance(value, Mapping):
        return _unwrap_record(_Record(cast(Mapping[object, object], value)), is_last_page)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | BriefingItem):
        return cast(Iterable[object], value)
    return [] if value is None else [value]


def _unwrap_record(record: _Record, is_last_page: bool) -> list[object]:
    """Return the entries of `record`, and a warning if it reports an error or content that is not read."""
    lists = {key: cast(list[object], part) for key, part in record.fields.items() if isinstance(part, list)}
    if record.get_text(*_TITLE_KEYS):
        ignored_keys = (key for key in _ENTRY_LIST_KEYS if lists.get(key))
        reason = "were not read: an object with a title is one entry."
        return [record.fields, *(_OutputWarning(f"The nested {key} {reason}") for key in ignored_keys)]
    entry_lists = [part for key, part in lists.items() if key not in _ERROR_KEYS]
    warnings: list[_OutputWarning] = []
    if error_text := record.get_error_text():
        if not any(entry_lists):
            return [record.fields]  # an invalid entry, so that it does not count as an empty list
        warnings.append(_OutputWarning(f"The output reports an error: {error_text}"))
    if is_last_page and any(map(record.fields.get, _NEXT_PAGE_KEYS)):
        warnings.append(_OutputWarning("The output is incomplete: it refers to a next page."))
    return [*entry_lists[0], *warnings] if len(entry_lists) == 1 else [record.fields]


def parse_items(
    entries: Iterable[object], kind: ItemKind, today: date, zone: tzinfo
) -> Iterator[BriefingItem | str]:
    """Yield the open items, and a warning for each problem. Raise `PulseError` if no entry is valid."""
    id_counts = Counter[str]()
    first_error, has_read_any = "", False
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, _OutputWarning):
            yield entry.text
            continue
        try:
            item, warnings = _parse_entry(entry, kind, today, zone)
        except ValueError as error:
            first_error = first_error or f"entry {number} {error}"
            yield f"Entry {number} was skipped: it {error}."
            continue
        has_read_any = True
        yield from (f"Entry {number}: {warning}." for warning in warnings)
        if item:
            id_counts[item.id] += 1
            if (occurrence := id_counts[item.id]) > 1:
                item = item.model_copy(update={"id": compute_id(item.id, occurrence)})
            yield item
    if first_error and not has_read_any:
        raise PulseError(f"no entry could be read: {first_error}")


def _parse_entry(
    entry: object, kind: ItemKind, today: date, zone: tzinfo
) -> tuple[BriefingItem | None, list[str]]:
    if isinstance(entry, BriefingItem):
        return entry, []
    if isinstance(entry, str):
        item, warnings = _parse_line(mask_prefix(entry, MAX_LINE_LENGTH)[:MAX_LINE_LENGTH].strip(), kind)
        if item and len(entry) > MAX_LINE_LENGTH:
            warnings.append(f"only its first {MAX_LINE_LENGTH:,} characters were read")
        return item, warnings
    if not isinstance(entry, Mapping):
        raise ValueError(f"is of type {type(entry).__name__}, not text or an object with a title")
    record = _Record(cast(Mapping[object, object], entry))
    return record.to_item(kind, today, zone), record.warnings


def _parse_line(line: str, kind: ItemKind) -> tuple[BriefingItem | None, list[str]]:
    first_line, _, remainder = line.partition("\n")  # a checkbox on a later line is a subtask
    if box := next(iter_checkboxes(first_line), None):
        line = f"{box.text}\n{remainder}" if box.is_open else ""
    line = _BULLET.sub("", line)
    if not line:
        return None, []
    due, warning = parse_deadline(line)
    item = BriefingItem(id=compute_id(*line.split()), kind=kind, title=line, due=due)
    return item, [warning] if warning else []


class _Record:
    def __init__(self, raw_fields: Mapping[object, object]) -> None:
        self.fields = {re.sub(r"[\s_-]", "", str(key)).lower(): value for key, value in raw_fields.items()}
        self.warnings: list[str] = []

    def get_text(self, *keys: str) -> str:
        """Return the first non-empty text among `keys`."""
        return next(filter(None, (_to_text(self.fields.get(key)) for key in keys)), "")

    def get_error_text(self) -> str:
        error = next(filter(None, map(self.fields.get, _ERROR_KEYS)), "")
        return truncate_text(mask_prefix(str(error), 200), 200)

    def to_item(self, default_kind: ItemKind, today: date, zone: tzinfo) -> BriefingItem | None:
        if not (title := self.get_text(*_TITLE_KEYS)):
            keys, error_text = truncate_text(", ".join(self.fields), 100), self.get_error_text()
            raise ValueError(f"has no title, only {keys or 'nothing'}{error_text and f' ({error_text})'}")
        if self._is_closed(today, zone):
            return None
        start, end = (self._get_date(key) for key in ("start", "end"))
        due = self._get_date("due", "duedate", "dueon", "dueat", "deadline")
        kind = self.get_text("kind").lower()
        if kind not in get_args(ItemKind):
            kind = "event" if start and end else default_kind
        if kind == "event" and not start and not self.fields.get("start"):
            self.warnings.append("it is an event without a start")
        if kind == "task":
            start = end = None  # a task's start time is not an appointment
        all_day = kind == "event" and start is not None and not isinstance(start, datetime)
        if start and all_day and (end is None or end == start):
            end = start + DAY
        url = self.get_text("htmlurl", "weburl", "url", "link")
        details = (self.get_text(key) for key in ("detail", "description", "body", "notes", "annotations"))
        return BriefingItem(
            id=self.get_text(*_ID_KEYS) or compute_id(title, url, start),
            kind=cast(ItemKind, kind),
            title=title,
            detail=next((part for part in details if part and part != title), ""),
            who=self.get_text("who", "from", "assignee", "assignees", "author"),
            where=self.get_text("where", "location", "project", "list", "repository"),
            url=url,
            start=start and to_aware_datetime(start, zone),
            end=end and to_aware_datetime(end, zone),
            all_day=all_day,
            due=due and to_aware_datetime(due, zone).date(),
            priority=_PRIORITIES.get(self.get_text("priority").lower(), "normal"),
        )

    def _is_closed(self, today: date, zone: tzinfo) -> bool:
        hidden_until = self._get_date("wait")
        flags = (str(self.fields.get(key)).lower() for key in ("done", "completed", "iscompleted"))
        return (
            self.get_text("status", "state").lower() in _CLOSED_STATUSES
            or any(flag in _TRUE_VALUES for flag in flags)
            or (hidden_until is not None and to_aware_datetime(hidden_until, zone).date() > today)
        )

    def _get_date(self, *keys: str) -> date | None:
        for key in keys:
            if value := self.fields.get(key):
                try:
                    return _parse_date(value)
                except AmbiguousDateError as error:
                    self.warnings.append(f"its {key} {error}")
                except ValueError, OverflowError, OSError:
                    quoted = truncate_text(repr(value), 60)
                    self.warnings.append(f"its {key} {quoted} is not a date like 2027-01-31")
        return None


def _to_text(value: Any, depth: int = 0) -> str:
    """Convert `value` to text: an object to its name, and a list to its joined elements."""
    if value is None or isinstance(value, bool) or depth > 2:
        return ""
    if isinstance(value, Mapping):
        names = (cast(Mapping[str, object], value).get(key) for key in (*_TITLE_KEYS, "login"))
        return next(filter(None, (_to_text(name, depth + 1) for name in names)), "")
    if isinstance(value, list | tuple):
        return "; ".join(filter(None, (_to_text(part, depth + 1) for part in cast(list[object], value))))
    return str(value).strip()


def _parse_date(value: object) -> date:
    """Parse ISO 8601, Unix time in seconds or milliseconds, or an unambiguous date."""
    if isinstance(value, Mapping):
        nested = cast(Mapping[str, object], value)
        value = nested.get("dateTime") or nested.get("datetime") or nested.get("date")
    text = str(value).strip()
    if re.fullmatch(r"\d{9,13}(?:\.\d+)?", text):
        return datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), UTC)
    parsed = parse_date_or_datetime(text)
    if not 1 < parsed.year < 9999:  # programs use the minimum or maximum date for "never"
        raise ValueError(text)
    return parsed

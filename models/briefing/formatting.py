"""Formats a briefing entry as plain text and as Markdown."""

from urllib.parse import quote

from ..common.markdown import escape_markdown, to_single_line
from ..common.text import format_count, truncate_text
from .entries import COMMITMENTS_SOURCE, BriefingEntry

MAX_TITLE_LENGTH = 100
_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


def get_source_name(entry: BriefingEntry) -> str:
    return "commitment" if entry.source == COMMITMENTS_SOURCE else entry.source


def format_timing(entry: BriefingEntry) -> str:
    """Return text such as `09:00`, `tomorrow all day` or `2 days overdue`."""
    item, days_left = entry.item, entry.days_left
    if days_left is None:
        return ""
    if item.kind != "event" or not item.start:
        if days_left < 0:
            return f"{format_count(-days_left, 'day')} overdue"
        return f"due {('today', 'tomorrow')[days_left]}" if days_left < 2 else f"due in {days_left} days"
    start, end = item.start.astimezone(entry.zone), (item.end or item.start).astimezone(entry.zone)
    day = ("", "tomorrow ")[days_left] if days_left < 2 else f"{start:%a} {start.day} {start:%b} "
    if item.all_day:
        return f"{day}all day"
    start_prefix = f"{start:%a} " if start.date() < entry.today else day
    end_suffix = f"–{end:%H:%M}" if end.date() == start.date() else f"–{end:%a %H:%M}"  # noqa: RUF001
    return f"{start_prefix}{start:%H:%M}{end_suffix if item.end else ''}"


def list_annotations(entry: BriefingEntry, *, redact_private: bool = False) -> list[str]:
    annotations = ["new"] * entry.is_new
    if entry.item.priority != "normal":
        annotations.append("urgent" if entry.item.priority == "urgent" else f"{entry.item.priority} priority")
    # An event stays listed until it ends, which does not mean that it was postponed.
    if (days := entry.days_listed) > 1 and entry.item.kind != "event":
        annotations.append(f"{_ORDINALS[days - 2]} day" if days <= 10 else f"day {days}")
    if other := entry.conflict:
        title = "a private event" if redact_private and other.private else truncate_text(other.item.title, 40)
        annotations.append(f"conflicts with {title}")
    return annotations


def format_plain_line(entry: BriefingEntry, *, redact_private: bool = False, verbose: bool = False) -> str:
    item, time = entry.item, format_timing(entry)
    title = item.title if verbose else truncate_text(item.title, MAX_TITLE_LENGTH)
    who = item.who if verbose else truncate_text(item.who, 40) * (item.kind == "mail")
    prefix = f"{time} {title}" if item.kind == "event" else title
    attributes = [get_source_name(entry), who, item.where * verbose, time * (item.kind != "event")]
    details = ", ".join(filter(None, [*attributes, *list_annotations(entry, redact_private=redact_private)]))
    next_step = f" → {entry.next_step}" if entry.next_step and not redact_private else ""
    return to_single_line(f"{prefix} ({details}){next_step}")


def format_markdown_line(entry: BriefingEntry, *, redact_private: bool = False) -> str:
    item = entry.item
    link = f" [open](<{quote(item.url, safe=':/?#@&=+,;%!*')}>)" if item.url else ""
    detail = f"\n  - {escape_markdown(item.detail)}" if item.detail else ""
    line = format_plain_line(entry, redact_private=redact_private, verbose=True)
    return f"- {escape_markdown(line)}{link}{detail}"

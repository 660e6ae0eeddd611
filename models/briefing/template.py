"""Renders a window as a Markdown note, using the user's `TEMPLATE.md`."""

import re
from datetime import tzinfo

from ..common.markdown import format_inline
from .entries import BriefingEntry
from .formatting import format_markdown_line
from .windows import CollectionResult, CollectorWindow

DEFAULT_TEMPLATE = "# {{name}}, {{date}}\n"
_KINDS = {"events": "event", "mail": "mail", "tasks": "task", "notes": "note"}
PLACEHOLDERS = ("name", "date", "items", *_KINDS)
_PLACEHOLDER = re.compile(r"\{\{([^{}\n]{1,50})\}\}")


def find_unknown_placeholders(template: str) -> list[str]:
    """Return the unknown placeholders, which rendering leaves unchanged."""
    return [match[0] for match in _PLACEHOLDER.finditer(template) if _get_name(match) not in PLACEHOLDERS]


def render_window(window: CollectorWindow, template: str | None, zone: tzinfo) -> str:
    """Render `window`. Items without a placeholder are appended, so that the note lists all items."""
    template = template or DEFAULT_TEMPLATE
    used = {_get_name(part) for part in _PLACEHOLDER.finditer(template)}
    entries = [BriefingEntry(window.collector, item, window.day, zone) for item in window.items]
    sections = {
        name: "\n".join(format_markdown_line(entry) for entry in entries if entry.item.kind == kind)
        for name, kind in _KINDS.items()
    }
    remaining = {name: text for name, text in sections.items() if text and name not in used}
    empty = "Nothing." if window.result is CollectionResult.OK else "Not collected."
    values = {name: text or empty for name, text in sections.items()} | {
        "name": format_inline(window.collector),
        "date": window.day.isoformat(),
        "items": "\n".join(remaining.values()) or empty,
    }
    parts = [_PLACEHOLDER.sub(lambda part: values.get(_get_name(part), part[0]), template).rstrip()]
    if "items" not in used:
        parts += [f"## {name.capitalize()}\n\n{text}" for name, text in remaining.items()]
    if window.result is not CollectionResult.OK:
        parts.append(f"> Not collected ({window.result}): {format_inline(window.cause)}")
    elif not window.items and not used & {"items", *_KINDS}:
        parts.append(empty)
    return "\n\n".join([*parts, *(f"> {format_inline(part)}" for part in window.warnings)]) + "\n"


def _get_name(placeholder: re.Match[str]) -> str:
    return placeholder[1].strip().lower()

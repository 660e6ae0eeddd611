"""The briefing, as a message of bounded size and as a Markdown note."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from ..common.markdown import format_inline
from ..common.text import format_count, truncate_text
from ..notifications.notification import Message, MessageSection
from .entries import BriefingEntry, Bucket
from .formatting import format_markdown_line, format_plain_line, get_source_name
from .windows import CollectionResult, CollectorWindow

MAX_LINES = {Bucket.YOURS: 12, Bucket.PREP: 10, Bucket.DISPATCH: 8, Bucket.SKIP: 3}
MAX_WARNINGS, MAX_LISTED_SOURCES, MAX_WARNING_LENGTH = 5, 4, 240
MAX_UI_LINES = 100  # per bucket


@dataclass(frozen=True)
class BriefingDocument:
    day: date
    windows: Sequence[CollectorWindow]
    entries: Sequence[BriefingEntry]
    """Sorted by urgency, most urgent first."""
    system_sections: Sequence[MessageSection] = ()
    explanation: str = ""
    classification_note: str = ""
    """A sentence that says how the entries were classified."""
    is_update: bool = False

    @property
    def title(self) -> str:
        return f"Briefing for {self.day:%A} {self.day.day} {self.day:%B}{', updated' * self.is_update}"

    def to_message(self, vault_hint: str) -> Message:
        """Build the notification. `vault_hint` says where to find the omitted entries."""
        warnings = self._list_warnings()
        sections = [MessageSection(heading=name, text=_format_bullets(lines)) for name, lines in warnings]
        is_truncated = False
        for bucket, entries in self._group_by_bucket():
            # List new entries first, so that an update does not omit them.
            ordered = sorted(entries, key=lambda entry: not entry.is_new)
            text = _format_bullets([format_plain_line(entry) for entry in ordered[: MAX_LINES[bucket]]])
            if omitted := ordered[MAX_LINES[bucket] :]:
                text, is_truncated = f"{text}\n{_format_omitted(omitted)}", True
            sections.append(MessageSection(heading=_format_heading(bucket, entries), text=text))
        if not self.entries:
            sections.append(MessageSection(text="The available sources have no items for today."))
        footer = " ".join(filter(None, [self.classification_note, vault_hint * is_truncated]))
        return Message(title=self.title, sections=(*sections, *self._build_system_sections()), footer=footer)

    def to_markdown(self, *, redact_private: bool = False, max_lines: int | None = None) -> str:
        """Render the note. `redact_private` omits private items, and any LLM text that could quote them."""
        redact_private = redact_private and any(part.private for part in (*self.windows, *self.entries))
        parts = [f"# {self.title}"]
        for heading, lines in self._list_warnings(redact_private=redact_private):
            parts += [f"## {heading}", "\n".join(f"- {format_inline(line)}" for line in lines)]
        for bucket, entries in self._group_by_bucket():
            visible = [entry for entry in entries if not (redact_private and entry.private)]
            lines = [format_markdown_line(row, redact_private=redact_private) for row in visible[:max_lines]]
            if omitted := visible[len(lines) :]:
                lines.append(f"- {format_inline(_format_omitted(omitted))}")
            if hidden := len(entries) - len(visible):
                lines.append(f"- {format_count(hidden, 'private item')}, in the message and the vault only")
            parts += [f"## {_format_heading(bucket, entries)}", "\n".join(lines)]
        for part in self._build_system_sections(redact_private=redact_private):
            lines = (f"- {format_inline(line.removeprefix('• '))}" for line in part.text.splitlines() if line)
            parts += [f"## {part.heading}", "\n".join(lines)]
        return "\n\n".join(filter(None, [*parts, format_inline(self.classification_note)])) + "\n"

    def _group_by_bucket(self) -> list[tuple[Bucket, list[BriefingEntry]]]:
        groups = [(bucket, [entry for entry in self.entries if entry.bucket is bucket]) for bucket in Bucket]
        return [(bucket, entries) for bucket, entries in groups if entries]

    def _build_system_sections(self, *, redact_private: bool = False) -> list[MessageSection]:
        explained = MessageSection(heading="What is new, explained", text=self.explanation)
        return [*self.system_sections, *([explained] if self.explanation and not redact_private else [])]

    def _list_warnings(self, *, redact_private: bool = False) -> list[tuple[str, list[str]]]:
        """Return the missing and incomplete sources. They come first, so the rest is not read as complete."""
        missing: dict[str, str] = {}
        incomplete: dict[str, str] = {}
        for window in self.windows:
            if window.result is not CollectionResult.OK:
                missing[window.collector] = window.format_cause(redact_private=redact_private)
            if window.warnings:
                is_redacted = redact_private and window.private
                incomplete[window.collector] = "see its window" if is_redacted else " ".join(window.warnings)
        groups = ("Missing", missing), ("Incomplete", incomplete)
        return [(heading, _format_warnings(warnings)) for heading, warnings in groups if warnings]


def _format_warnings(warnings: dict[str, str]) -> list[str]:
    """Return a line for each of the first `MAX_WARNINGS` collectors, then only the names of the rest."""
    lines = [truncate_text(f"{name}: {text}", MAX_WARNING_LENGTH) for name, text in warnings.items()]
    others = ", ".join(list(warnings)[MAX_WARNINGS:])
    return [*lines[:MAX_WARNINGS], f"and {others}"] if others else lines


def _format_heading(bucket: Bucket, entries: Sequence[BriefingEntry]) -> str:
    return f"{bucket} ({len(entries):,}): {bucket.description}"


def _format_bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"• {line}" for line in lines)


def _format_omitted(entries: Sequence[BriefingEntry]) -> str:
    sources = Counter(map(get_source_name, entries))
    parts = [f"{number:,} from {name}" for name, number in sources.most_common(MAX_LISTED_SOURCES)]
    parts += ["…"] * (len(sources) > MAX_LISTED_SOURCES)
    origin = f": {', '.join(parts)}" if len(sources) > 1 else f" from {next(iter(sources))}"
    urgent_count = sum(entry.is_urgent for entry in entries)
    return f"and {len(entries):,} more{origin}{f' ({urgent_count:,} urgent)' * bool(urgent_count)}"

"""Audits the vault's templates, learnings and links."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from ...models.audit.learnings import find_conflicts, parse_learnings
from ...models.audit.markdown_parser import LinkIndex, extract_headings, extract_links
from ...models.audit.report import AuditFinding, AuditTopic
from ...models.briefing.settings import SECRETARY
from ...models.briefing.template import PLACEHOLDERS, find_unknown_placeholders
from ...models.common.text import format_count, truncate_text
from ..briefing.vault_notes import LEARNINGS, TEMPLATE, get_guide_path
from ..vault import Vault, VaultError

MAX_NAMES_SHOWN = 5
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")


def check_template(vault: Vault, collector: str, windows: Sequence[str]) -> Iterator[AuditFinding]:
    """Compare the template with `windows`, the paths of the week's notes, oldest first."""
    note = get_guide_path(vault, collector, TEMPLATE)
    if not (template := vault.read_note(note)):
        return
    if unknown := find_unknown_placeholders(template):
        text = f"It has unknown placeholders: {_format_names(unknown)}."
        proposal = f"Use one of {', '.join(PLACEHOLDERS)}."
        yield AuditFinding(
            topic=AuditTopic.TEMPLATES, subject=note, fingerprint="unknown", text=text, proposal=proposal
        )
    expected = [title for title in extract_headings(template) if not _PLACEHOLDER.fullmatch(title)]
    broken: dict[str, list[str]] = {}
    for window in windows:
        if (text := vault.read_note(window, limit=20_000_000)) is None:
            continue
        # An older window was rendered with an earlier template.
        is_older = vault.resolve_path(window).stat().st_mtime < vault.resolve_path(note).stat().st_mtime
        actual = extract_headings(text)
        missing = [title for title in expected if not any(_matches_heading(title, line) for line in actual)]
        if missing and (not is_older or window == windows[-1]):
            broken[Path(window).name] = missing
    if broken:
        titles = _format_names([*dict.fromkeys(f'"{title}"' for row in broken.values() for title in row)])
        yield AuditFinding(
            topic=AuditTopic.TEMPLATES,
            subject=collector,
            fingerprint=titles,
            text=f"Its template has {titles}, which is missing from {_format_names(list(broken))}.",
            proposal=f"Restore the heading, or remove it from {note}.",
        )


def check_learnings(vault: Vault, agent: str) -> Iterator[AuditFinding]:
    """Compare the learnings of `agent` with each other and with the secretary's, which apply to all."""
    shared_note, agent_note = (get_guide_path(vault, name, LEARNINGS) for name in (SECRETARY, agent))
    notes = dict.fromkeys([shared_note, agent_note])
    learnings = chain.from_iterable(parse_learnings(note, vault.read_note(note) or "") for note in notes)
    return (finding for finding in find_conflicts(learnings) if finding.subject == agent_note)


def check_links(vault: Vault) -> Iterator[AuditFinding]:
    index = cache(lambda: LinkIndex(_walk_files(vault.root)))
    for note in vault.list_written_notes():
        try:
            targets = dict.fromkeys(extract_links(vault.read_note(note) or ""))
        except VaultError as error:
            yield build_unreadable_finding(note, error)
            continue
        if broken := [target for target in targets if not index().has_target(target, source_note=note)]:
            yield AuditFinding(
                topic=AuditTopic.LINKS,
                subject=note,
                fingerprint=_format_names(broken),
                text=f"It links to {format_count(len(broken), 'missing note')}: {_format_names(broken)}.",
                proposal="Restore the moved note, or remove the link.",
            )


def build_unreadable_finding(subject: str, error: Exception) -> AuditFinding:
    return AuditFinding(
        topic=AuditTopic.UNREAD, subject=subject, text=f"{error}.", proposal="Make it readable."
    )


def _matches_heading(expected: str, heading: str) -> bool:
    return all(part.strip().casefold() in heading.casefold() for part in _PLACEHOLDER.split(expected))


def _walk_files(root: Path) -> Iterator[str]:
    for parent, directories, files in os.walk(root):
        directories[:] = [name for name in directories if not name.startswith(".")]  # such as .git and .trash
        relative = Path(parent).relative_to(root)
        yield from ((relative / name).as_posix() for name in files)


def _format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - MAX_NAMES_SHOWN:,} more" if len(names) > MAX_NAMES_SHOWN else ""
    return ", ".join(truncate_text(name, 100) for name in names[:MAX_NAMES_SHOWN]) + suffix

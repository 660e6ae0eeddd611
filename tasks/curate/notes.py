"""Copies session notes from the database to the vault, each linked to its project and to what came before."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from itertools import chain, count
from pathlib import PurePosixPath

from ...models.common.markdown import format_inline, to_file_name
from ...models.curate.settings import SessionNote
from ...store import curate
from ..vault import Vault

MAX_OPEN_ITEMS = 20


def get_project_name(directory: str, project_names: Mapping[str, str]) -> str:
    """`taken` has the name of each known folder. Letter case does not tell two files apart everywhere."""
    if directory in project_names:
        return project_names[directory]
    path, used = PurePosixPath(directory), {candidate.casefold() for candidate in project_names.values()}
    name = to_file_name(path.name)
    candidates = chain(
        [name, f"{name} ({to_file_name(path.parent.name)})"], (f"{name} ({n})" for n in count(2))
    )
    return next(candidate for candidate in candidates if candidate.casefold() not in used)


def write_pending_notes(vault: Vault, zone: tzinfo) -> list[SessionNote]:
    """Raises `VaultError`. What is not written stays in the database for the next run."""
    with vault.store.read_transaction() as db:
        pending = curate.list_unwritten_notes(db)
    return [_write_note(vault, note, zone) for note in pending]


def _write_note(vault: Vault, note: SessionNote, zone: tzinfo) -> SessionNote:
    with vault.store.read_transaction() as db:
        others = curate.list_project_notes(db, note.project)
    # The user may have moved or deleted any, and a link must lead somewhere.
    others = [
        item
        for item in others
        if item.path and item.id != note.id and vault.resolve_path(item.path).is_file()
    ]
    day = note.ended_at.astimezone(zone).date()
    stem = f"Sessions/{note.project}/{day} {to_file_name(note.takeaways.title or 'Session')}"
    used = {item.path.casefold() for item in others}
    paths = chain([f"{stem}.md"], (f"{stem} ({number}).md" for number in count(2)))
    path = next(item for item in paths if item.casefold() not in used)
    note = note.model_copy(
        update={"path": vault.write_unique_note(path, _format_session_note(note, others, zone))}
    )
    vault.write_note(_get_project_path(note), _format_project_note([*others, note]))
    with vault.store.write_transaction() as db:
        curate.mark_written(db, note)
    return note


def _format_session_note(note: SessionNote, others: Sequence[SessionNote], zone: tzinfo) -> str:
    summary = note.takeaways
    earlier = [item for item in others if item.ended_at <= note.ended_at]
    continued = [item for item in earlier if item.transcript == note.transcript][-1:]
    metadata = [
        f"Project: {_format_link(_get_project_path(note))}",
        *(f"Continues: {_format_link(item.path)}" for item in continued),
        *(f"Previous session: {_format_link(item.path)}" for item in earlier[-1:] if item not in continued),
        *([f"Branch: {format_inline(note.branch)}"] if note.branch else []),
        f"Session: {format_inline(note.transcript.rpartition('/')[2])}",
    ]
    coverage = f"{note.turns - note.turns_left_out:,} of {note.turns:,}"
    return _join_blocks(
        f"---\ntype: session\ndate: {note.ended_at.astimezone(zone):%F}\n---",
        f"# {format_inline(summary.title or 'Session')}",
        "\n".join(f"- {item}" for item in metadata),
        format_inline(summary.summary),
        _format_section("Decisions", [format_inline(item) for item in summary.decisions]),
        _format_section("Lessons", [format_inline(item) for item in summary.lessons]),
        _format_section("Open ends", [format_inline(item) for item in summary.open_ends]),
        f"*Written by a model, from {coverage} turns.*",
    )


def _format_project_note(notes: Sequence[SessionNote]) -> str:
    newest_first = sorted(notes, key=lambda note: (note.ended_at, note.id), reverse=True)
    open_items = [
        f"{format_inline(item)} ({_format_link(n.path)})"
        for n in newest_first[:3]
        for item in n.takeaways.open_ends
    ]
    return _join_blocks(
        "---\ntype: project\n---",
        f"# {format_inline(notes[0].project)}",
        format_inline(notes[0].directory),
        _format_section("Left open by the latest sessions", open_items[:MAX_OPEN_ITEMS]),
        _format_section("Sessions", [_format_link(note.path) for note in newest_first]),
    )


def _get_project_path(note: SessionNote) -> str:
    return f"Projects/{note.project}.md"


def _format_link(path: str) -> str:
    return f"[[{path.removesuffix('.md')}|{PurePosixPath(path).stem}]]"


def _format_section(heading: str, items: Sequence[str]) -> str:
    return "\n".join([f"## {heading}", "", *(f"- {item}" for item in items)]) if items else ""


def _join_blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"

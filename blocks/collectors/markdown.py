"""The open checkboxes in a directory of notes."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field
lazy from w3lib.encoding import html_to_unicode

from ...models.briefing.items import BriefingItem, Priority, compute_id, get_due_sort_key
from ...models.common.base import coerce_to_list
from ...models.common.checkboxes import Checkbox, iter_checkboxes
from ...models.common.paths import is_directory, is_file
from ...models.signals.watch_roots import IGNORED_DIRECTORIES
from .base import Collector, CollectorContext, has_decoding_errors
from .errors import CollectorError

MAX_NOTE_BYTES = 2_000_000
MAX_FILES = 200_000

_SUFFIXES = (".md", ".markdown")
_VAULT_PATTERNS = ("Agents/*/windows", "Agents/*/TEMPLATE.md", "Agents/*/LEARNINGS.md")
"""The directory can contain Pulse's vault, whose earlier windows must not be collected again."""
_PRIORITY_SYMBOLS: dict[str, Priority] = {"🔺": "urgent", "⏫": "high", "🔽": "low", "⏬": "low"}


class MarkdownCollector(Collector):
    """The open tasks in a directory of Markdown notes."""

    _block_type_name = "Pulse Markdown Collector"

    path: str = Field(min_length=1)
    """A directory, or a single note."""
    exclude: Annotated[list[str], BeforeValidator(coerce_to_list)] = []
    """Glob patterns of files and directories to exclude, such as `Templates` or `*.excalidraw.md`."""
    undated: bool = True
    """Whether to include tasks without a due date."""

    def run_preflight(self, context: CollectorContext) -> None:
        if not os.access(path := context.home.resolve_path(self.path), os.R_OK):
            raise CollectorError(f"{path} does not exist or is not readable")

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        root = context.home.resolve_path(self.path)
        tasks: list[BriefingItem] = []
        failures: list[OSError] = []
        notes = self._iter_notes(root, context, failures) if is_directory(root) else [(root, root.name)]
        note_count = 0
        for note, name in notes:
            note_count += 1
            try:
                if note.stat().st_size > MAX_NOTE_BYTES:
                    yield f"{name} was skipped: it is larger than {MAX_NOTE_BYTES / 1e6:g} MB."
                elif not is_file(note):  # reading a named pipe would block
                    yield f"{name} was skipped: it is not a regular file."
                else:
                    _, text = html_to_unicode("text/markdown; charset=utf-8", note.read_bytes())
                    boxes = [box for box in iter_checkboxes(text) if box.is_open]
                    # Undecodable prose hides no task, but UTF-16 without a BOM hides all of them.
                    if "\0" in text or any(has_decoding_errors(box.text) for box in boxes):
                        yield f"{name} is not valid UTF-8, so its tasks may be wrong or missing."
                    for box in boxes:
                        if box.parse_warning:
                            yield f"{name}, line {box.line}: {box.parse_warning}."
                    tasks += self._iter_tasks(boxes, name)
            except OSError as error:
                failures.append(error)
            if len(tasks) > 2 * self.max_items:
                tasks = sorted(tasks, key=get_due_sort_key)[: self.max_items + 1]
        for error in failures:
            yield f"{os.path.relpath(error.filename or root, root)} was skipped: {error.strerror}."
        if not note_count and not failures:  # such as the mount point of an unmounted share
            yield f"{self.path} contains no Markdown note."
        yield from sorted(tasks, key=get_due_sort_key)

    def _iter_notes(
        self, root: Path, context: CollectorContext, failures: list[OSError]
    ) -> Iterator[tuple[Path, str]]:
        entry_count = 0
        for parent, directories, files in os.walk(root, onerror=failures.append):
            if (entry_count := entry_count + len(directories) + len(files)) > MAX_FILES:
                raise CollectorError(f"{root} has more than {MAX_FILES:,} files; set path to a subdirectory")
            relative = Path(parent).relative_to(root)
            directories[:] = sorted(name for name in directories if self._should_include(relative / name))
            for directory in (Path(parent, name) for name in directories):
                if directory.is_symlink() and not directory.resolve().is_relative_to(root.resolve()):
                    failures.append(OSError(0, "symlinks to directories are not followed", directory))
            for name in sorted(files):
                context.seconds_left()
                if name.lower().endswith(_SUFFIXES) and self._should_include(relative / name):
                    yield Path(parent, name), str(relative / name)

    def _should_include(self, path: Path) -> bool:
        if path.name.startswith(".") or path.name in IGNORED_DIRECTORIES:
            return False
        patterns = (glob.removeprefix("./").strip("/").lower() for glob in (*self.exclude, *_VAULT_PATTERNS))
        return not any(fnmatch(f"/{path}".lower(), f"*/{pattern}") for pattern in patterns)

    def _iter_tasks(self, boxes: Iterable[Checkbox], name: str) -> Iterator[BriefingItem]:
        text_counts = Counter[str]()
        for box in boxes:
            if box.due or self.undated:
                text = " ".join(box.text.split())
                text_counts[text] += 1  # not the line number, which changes with each edit above it
                levels: list[Priority] = [level for sign, level in _PRIORITY_SYMBOLS.items() if sign in text]
                yield BriefingItem(
                    id=compute_id(name, text, text_counts[text]),
                    kind="task",
                    title=text,
                    where=name,
                    due=box.due,
                    priority=levels[0] if levels else "normal",
                )

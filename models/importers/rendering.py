"""Renders an import plan as TOML, an environment file and a report."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import tomli_w

from ..common.text import format_count
from .plan import ImportPlan, Section, Settings, SourceItem, Table
from .secret_values import VARIABLE_REFERENCE, Secret, unmark_variables

_ITEM_NOUNS: dict[Section, str] = {
    "checks": "monitor",
    "channels": "notification provider",
    "maintenance": "maintenance window",
}
_MAX_INLINE_LENGTH = 90


@dataclass(frozen=True)
class ImportResult:
    toml: str
    secrets: dict[str, Secret]
    """The new environment variables that `toml` references."""
    source_variables: list[str]
    """The variables that the source configuration already used, and that Pulse also needs."""
    report: list[str]
    """One line for each note, and then the totals."""

    def render_env_file(self) -> str:
        """Return assignments for a POSIX shell, which expands the references to `source_variables`."""
        return "".join(f'{name}="{_escape_value(secret.value)}"\n' for name, secret in self.secrets.items())


def _escape_value(value: str) -> str:
    """With `${NAME?}`, the shell reports an unset variable instead of omitting that part of a URL."""
    return VARIABLE_REFERENCE.sub(r"${\1?}", re.sub(r'[\\"$`]', r"\\\g<0>", value))


def render_plan(plan: ImportPlan) -> ImportResult:
    writer = _TomlWriter(plan)
    blocks = [[_format_comment(f"Imported from {plan.tool}."), *map(_format_note, plan.notes)]]
    report = list(plan.notes)
    totals: list[str] = []
    for section, noun in _ITEM_NOUNS.items():
        items = plan.list_items(section)
        blocks += (list(writer.render_item(item)) for item in items)
        report += (f"{noun} {item.label}: {note}" for item in items for note in item.notes)
        if items or section == "checks":
            imported = [item for item in items if item.enabled_tables]
            note_count = sum(bool(item.notes) for item in imported)
            suffix = f" ({note_count:,} with notes)" if note_count else ""
            totals.append(f"{len(imported):,} of {format_count(len(items), noun)}{suffix}")
    report.append(f"Imported {', '.join(totals)}.")
    toml = "\n".join("".join(f"{line}\n" for line in block) for block in blocks)
    return ImportResult(
        toml, writer.secrets, sorted(writer.source_variables), list(map(_escape_text, report))
    )


class _TomlWriter:
    """Lays out inline tables and comments, which tomli-w lacks. tomli-w encodes every key and scalar."""

    def __init__(self, plan: ImportPlan) -> None:
        self._prefix = plan.variable_prefix
        self.secrets: dict[str, Secret] = {}
        self.source_variables = set[str]()

    def render_item(self, item: SourceItem) -> Iterator[str]:
        if item.notes or [table.name for table in item.tables[:1]] != [item.label]:
            yield _format_comment(item.label)
        yield from map(_format_note, item.notes)
        for index, table in enumerate(item.tables):
            if index:
                yield ""
            lines = "\n".join(self._render_table(table)).split("\n")
            yield from lines if table.is_enabled else (f"# {line}" for line in lines)

    def _render_table(self, table: Table) -> Iterator[str]:
        yield f"[{table.section}.{_format_key(table.name)}]"
        for key, value in table.settings.items():
            entries = cast(Settings, value) if isinstance(value, dict) else {None: value}
            for subkey, entry in entries.items():
                dotted_key = key if subkey is None else f"{key}.{_format_key(subkey)}"
                yield f"{dotted_key} = {self._format_value(entry, f'{table.name}_{subkey or key}')}"

    def _format_value(self, value: object, variable_hint: str) -> str:
        if isinstance(value, Secret):
            return f"{{ env = {_format_scalar(self._assign_variable(value, variable_hint))} }}"
        if not isinstance(value, list):
            return _format_scalar(value)
        elements = [self._format_value(element, variable_hint) for element in cast(list[object], value)]
        if len(inline := ", ".join(elements)) <= _MAX_INLINE_LENGTH:
            return f"[{inline}]"
        return "[\n" + "".join(f"    {element},\n" for element in elements) + "]"

    def _assign_variable(self, secret: Secret, hint: str) -> str:
        self.source_variables.update(VARIABLE_REFERENCE.findall(secret.value))
        if reference := VARIABLE_REFERENCE.fullmatch(secret.value):
            return reference[1]
        ascii_hint = unicodedata.normalize("NFKD", hint).encode("ascii", "ignore").decode()
        name = stem = "_".join([self._prefix, *re.findall("[A-Z0-9]+", ascii_hint.upper())])
        if name in self.secrets or name in self.source_variables:
            name = f"{stem}__{len(self.secrets)}"  # no stem has two consecutive underscores
        self.secrets[name] = secret
        return name


@lru_cache(1024, typed=True)
def _format_scalar(value: object) -> str:
    value = unmark_variables(value) if isinstance(value, str) else value
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")


def _format_key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _escape_text(text: str) -> str:
    """Escape line breaks and control characters, which would end a comment or reach the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in unmark_variables(text))


def _format_comment(text: str) -> str:
    return f"# {_escape_text(text)}"


def _format_note(note: str) -> str:
    return _format_comment(f"NOTE: {note}")

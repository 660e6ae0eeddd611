"""Paths into a JSON document, such as `nodes[0].up`, and the values that they select."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

MISSING = sentinel("MISSING")
MAX_PATH_STEPS = 50

STRING_LITERAL = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_KEY = r"""[^\s.\[\]()<>=!"',*]++"""
_ACCESSOR = rf"\.{_KEY}|\[(?:\*|-?\d{{1,9}}|{STRING_LITERAL})\]"
PATH = re.compile(rf"(?:{_KEY}|(?=\[))(?:{_ACCESSOR})*+")
_STEP = re.compile(rf"{_ACCESSOR}|{_KEY}")
_TABLE_KEY_SEGMENT = re.compile(r"[^.\[\]]+")


class PathStep(NamedTuple):
    label: str
    """The step as it is written, such as `.up` or `[0]`."""
    key: str | int | None
    """An object key or an array index. `None` selects every element."""
    is_table_key: bool = False
    """Whether `key` comes from a `json` table, where it is a literal key or else a whole path."""


def parse_string_literal(literal: str) -> str:
    """Parse a JSON string, or a single-quoted string, which has no escapes."""
    return literal[1:-1] if literal.startswith("'") else json.loads(literal)


def parse_path(path: str) -> tuple[PathStep, ...]:
    """Split `path`, which matches `PATH`, into its steps. `$` is the root."""
    labels: list[str] = _STEP.findall(path)
    if len(labels) > MAX_PATH_STEPS:
        raise ValueError(f"a path has at most {MAX_PATH_STEPS} steps")
    return tuple(PathStep(label, _parse_key(label)) for label in labels[labels[0] == "$" :])


def _parse_key(label: str) -> str | int | None:
    if not label.startswith("["):
        return label.removeprefix(".")
    if label == "[*]":
        return None
    return parse_string_literal(label[1:-1]) if label[1] in "\"'" else int(label[1:-1])


def select_values(value: object, steps: Sequence[PathStep], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield `(path, value or MISSING)` for each selected value. `[*]` of an empty array is `MISSING`."""
    for index, step in enumerate(steps):
        if step.key is None and isinstance(value, list) and value:
            for element_index, element in enumerate(cast(list[object], value)):
                yield from select_values(element, steps[index + 1 :], f"{prefix}[{element_index}]")
            return
        value, prefix = _apply_step(cast(object, value), step), prefix + step.label
    yield prefix.removeprefix(".") or "$", value


def _apply_step(value: Any, step: PathStep) -> object:
    if not step.is_table_key or (isinstance(value, dict) and step.key in value):
        return _get_child(cast(object, value), step.key)
    for segment in _TABLE_KEY_SEGMENT.findall(str(step.key).removeprefix("$")):
        value = _get_child(cast(object, value), segment)
    return cast(object, value)


def _get_child(value: object, key: str | int | None) -> object:
    if isinstance(value, dict) and key is not None:
        return cast(dict[str, object], value).get(str(key), MISSING)
    if isinstance(value, list):
        elements = cast(list[object], value)
        index = int(key) if isinstance(key, str) and key.isdecimal() else key
        if isinstance(index, int) and -len(elements) <= index < len(elements):
            return elements[index]
    return MISSING


def format_json(value: object) -> str:
    return "missing" if value is MISSING else json.dumps(value, ensure_ascii=False, default=str)

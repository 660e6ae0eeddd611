"""Reads a Gatus configuration: a YAML file, a directory of them, or a Kubernetes ConfigMap."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, cast

import yaml

from ...models.common.base import PulseError
from ...models.importers.plan import Settings
from ...models.importers.secret_values import mark_variables
from .source_files import MAX_SOURCE_BYTES, read_source_text

MAX_DEPTH = 50
MAX_NODES = 2_000_000
MAX_FILES = 5_000
_YAML_SUFFIXES = (".yaml", ".yml")


class _StringLoader(yaml.CSafeLoader):
    """Loads scalars as strings, as Gatus does for string fields. YAML 1.1 would read `23:00` as 1380."""

    yaml_implicit_resolvers = {
        character: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for character, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass
class _Collection:
    """An open mapping or sequence."""

    anchor: str | None
    start_size: int
    keys: set[str] | None
    """None for a sequence."""
    child_count: int = 0


def read_gatus_config(path: Path) -> Settings:
    """Return the merged configuration, in which `$NAME` is a variable reference."""
    if not path.is_dir():
        return _merge_documents(_read_documents(path))
    # Kubernetes mounts each file a second time, under `..data`.
    files = [
        file
        for file in sorted(path.rglob("*.y*ml"))
        if file.suffix in _YAML_SUFFIXES and ".." not in str(file.relative_to(path)) and file.is_file()
    ]
    if not files:
        raise PulseError("the directory has no .yaml or .yml file")
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files) > MAX_SOURCE_BYTES:
        raise PulseError(
            f"the directory exceeds {MAX_FILES:,} YAML files or {MAX_SOURCE_BYTES // 1_000_000} MB"
        )
    documents: list[Settings] = []
    for file in files:
        try:
            documents += _read_documents(file)
        except PulseError as error:
            raise PulseError(f"{file.relative_to(path)}: {error}") from None
    return _merge_documents(documents)


def _read_documents(file: Path) -> Iterator[Settings]:
    """Yield the documents of `file` and of the YAML files in its ConfigMaps, except Kubernetes objects."""
    for document in _parse_yaml(mark_variables(read_source_text(file))):
        if "apiVersion" not in document:
            yield document
        elif document.get("kind") == "ConfigMap" and isinstance(document.get("data"), dict):
            for name, content in cast(dict[object, object], document["data"]).items():
                if str(name).endswith(_YAML_SUFFIXES) and isinstance(content, str):
                    yield from (nested for nested in _parse_yaml(content) if "apiVersion" not in nested)


def _parse_yaml(text: str) -> Iterator[Settings]:
    try:
        _validate_structure(text)
        documents: list[object] = list(yaml.load_all(text, _StringLoader))
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PulseError(f"invalid YAML on line {line_number}: {error.problem}") from None
    except yaml.YAMLError, ValueError, KeyError:
        raise PulseError(
            "invalid YAML: it has a control character, or a value that contradicts its tag"
        ) from None
    for document in filter(None, documents):
        if not isinstance(document, dict):
            raise PulseError("expected a YAML mapping with the key endpoints")
        yield cast(Settings, document)


def _validate_structure(text: str) -> None:
    """Limit the depth and the size with aliases expanded, and reject duplicate keys, as Gatus does."""
    stack: list[_Collection] = []
    anchor_sizes: dict[str | None, int] = {}
    size = 0
    for event in cast(Iterator[Any], yaml.parse(text, _StringLoader)):  # pyright: ignore[reportUnknownMemberType]
        if isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            anchor_sizes[collection.anchor] = size - collection.start_size
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            _record_child(stack[-1], event)
        anchor = cast(str | None, event.anchor)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(
                _Collection(anchor, size, set() if isinstance(event, yaml.MappingStartEvent) else None)
            )
            anchor_sizes[anchor] = MAX_NODES  # an alias inside its own anchor expands without end
            size += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[anchor] = 1 + len(event.value) // 20
            size += anchor_sizes[anchor]
        else:
            size += anchor_sizes.get(anchor, 1)
        if len(stack) > MAX_DEPTH:
            raise PulseError(f"the YAML is nested more than {MAX_DEPTH} levels deep")
        if size > MAX_NODES:
            raise PulseError(f"the YAML expands to more than {MAX_NODES:,} nodes")


def _record_child(parent: _Collection, event: Any) -> None:
    parent.child_count += 1
    if parent.keys is not None and parent.child_count % 2 and isinstance(event, yaml.ScalarEvent):
        if event.value in parent.keys and event.value != "<<":
            line_number = cast(Any, event).start_mark.line + 1
            raise PulseError(f"invalid YAML on line {line_number}: duplicate key {event.value[:50]!r}")
        parent.keys.add(event.value)


def _merge_documents(documents: Iterable[Settings]) -> Settings:
    return reduce(_merge_mappings, documents, Settings())


def _merge_mappings(first: Settings, second: Settings, key_prefix: str = "") -> Settings:
    """Merge mappings recursively and concatenate lists. Two different scalars are an error, as in Gatus."""
    merged = dict(first)
    for key, value in second.items():
        previous = merged.get(key)
        if previous is None or value is None:
            merged[key] = previous or value
        elif isinstance(previous, list) and isinstance(value, list):
            merged[key] = previous + value
        elif isinstance(previous, dict) and isinstance(value, dict):
            merged[key] = _merge_mappings(
                cast(Settings, previous), cast(Settings, value), f"{key_prefix}{key}."
            )
        elif previous != value:
            raise PulseError(f"{key_prefix}{key} has different values in two files")
    return merged

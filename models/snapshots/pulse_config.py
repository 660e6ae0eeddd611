"""Formats the settings of `pulse.toml` for a diff, and summarizes an edit."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

from ..common.masking import MASK, mask_data, mask_secrets
from .files import describe_edit

# These hold secrets that no pattern recognizes, such as an Apprise URL or a private calendar address.
_PRIVATE_TABLES = {"channels", "collectors", "watchdog_url", "database_url"}
_PRIVATE_KEYS = {"headers", "env", "secrets", "body", "ping_key"}
_TYPED_TABLE = re.compile(r"^([^=\n]+)\.type = ", re.MULTILINE)


def format_settings(table: Mapping[str, Any]) -> str:
    """Return one masked `dotted.key = value` line for each setting, sorted by key."""
    return mask_secrets("\n".join(sorted(_iter_lines(mask_data(table), ()))))


def summarize_edit(old: str, new: str) -> str:
    """Return one changed setting of two results of `format_settings`, and the added and removed tables."""
    old_tables, new_tables = set(_TYPED_TABLE.findall(old)), set(_TYPED_TABLE.findall(new))
    prefixes = tuple(f"{table}." for table in old_tables ^ new_tables)
    old, new = (
        "\n".join(line for line in text.split("\n") if not line.startswith(prefixes)) for text in (old, new)
    )
    parts = [describe_edit(old, new)[0]]
    for verb, tables in (("added", new_tables - old_tables), ("removed", old_tables - new_tables)):
        if tables:
            parts.append(
                f"{verb} [{min(tables)}]" + (f" and {len(tables) - 1:,} more" if len(tables) > 1 else "")
            )
    return "; ".join(filter(None, parts))


def _iter_lines(value: object, keys: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in cast(dict[str, object], value).items():
            yield from _iter_lines(item, (*keys, key))
        return
    is_private = keys[0] in _PRIVATE_TABLES or not _PRIVATE_KEYS.isdisjoint(keys[1:])
    is_shown = not is_private or isinstance(value, int | float)
    yield f"{'.'.join(keys)} = {json.dumps(value if is_shown else MASK, ensure_ascii=False)}"

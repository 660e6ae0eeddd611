"""The parameters and the output format of the read tools: JSON lines, in pages that fit one tool result."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo

from ...models.common.text import truncate_text
from ..tools.tool import MAX_OUTPUT_LENGTH

type Record = Mapping[str, object]

MAX_FIELD_LENGTH = 300
_PAGE_LENGTH = MAX_OUTPUT_LENGTH - 400
"""Reserves characters for the line that names the next page, and for masking."""

NAME_PARAMETER = {"type": "string", "minLength": 1, "maxLength": 300}
ID_PARAMETER = {"type": "integer", "minimum": 1, "maximum": 2**63 - 1}
OFFSET_PARAMETER = {"type": "integer", "minimum": 0, "description": "From the previous page's last line."}
NOT_RUNNING_NOTE = "Pulse is not running, so this data is not current."


def format_record(record: Record, zone: tzinfo) -> str:
    """Return `record` as one JSON object, with local times and without its empty values."""

    def serialize_value(value: object) -> str:
        return (
            value.astimezone(zone).isoformat(timespec="seconds")
            if isinstance(value, datetime)
            else str(value)
        )

    fields = {key: value for key, value in record.items() if value not in (None, "", [], (), {})}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=serialize_value)


def shorten_field(text: str) -> str:
    return truncate_text(text, MAX_FIELD_LENGTH)


def format_page(
    lines: Sequence[str], get_next_page: Callable[[int], str], *, header: str = "", has_more: bool = False
) -> str:
    """Join `header` and the first `lines` that fit, at least one.

    If some are omitted or `has_more` is set, the last line has `get_next_page(line_count)`, the argument
    that continues after the `line_count` included lines.
    """
    page = [truncate_text(header, _PAGE_LENGTH // 2)] if header else []
    remaining_length, line_count = _PAGE_LENGTH - sum(map(len, page)), 0
    for line in lines:
        if line_count and len(line) >= remaining_length:
            break
        page.append(truncate_text(line, remaining_length))
        remaining_length -= len(page[-1]) + 1
        line_count += 1
    if line_count and (has_more or line_count < len(lines)):
        page.append(json.dumps({"truncated": f"For the next page, add {get_next_page(line_count)}."}))
    return "\n".join(page)


def format_offset_page(lines: Sequence[str], offset: int, *, header: str = "") -> str:
    """Return the page of `lines` that starts at the index `offset`."""
    offset = int(offset)  # JSON Schema accepts 2.0 as an integer
    return format_page(lines[offset:], lambda line_count: f"offset={offset + line_count}", header=header)

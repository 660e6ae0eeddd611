"""The tool `get_briefing`."""

from functools import partial

from ...models.common.times import DAY, format_duration, get_utc_now
from ..operations.briefing import get_latest_briefing
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .output import OFFSET_PARAMETER, format_offset_page, format_record


def build_briefing_tool(runtime: Runtime, include_private: bool) -> Tool:
    return Tool(
        "get_briefing",
        "The latest briefing (calendar, tasks, mail, commitments) and the latest digest of the systems."
        + ("" if include_private else " Private items are omitted; for commitments, call list_commitments."),
        build_input_schema({}, {"offset": OFFSET_PARAMETER}),
        partial(_format_briefing, runtime, include_private),
    )


def _format_briefing(runtime: Runtime, include_private: bool, /, offset: int = 0) -> str:
    lines: list[str] = []
    for briefing in get_latest_briefing(runtime, include_private=include_private):
        age = get_utc_now() - briefing.time
        header = {
            "kind": "briefing" if briefing.is_markdown else "digest",
            "written": briefing.time,
            "stale": f"It is {format_duration(age)} old." if age > DAY else "",
        }
        lines += [format_record(header, runtime.config.timezone), *filter(None, briefing.text.splitlines())]
    if not lines:
        return "No briefing or digest has been written yet."
    return format_offset_page(lines, offset) or f"`offset` must be less than {len(lines)}."

"""User-defined LLM tools. Each kind of tool is a module, named after the key that selects it."""

import re
from importlib import import_module

from ...models.common.base import normalize_case
from ...models.common.config_errors import ConfigError, format_suggestion, validate_table
from ...models.config.settings import Table
from .base import UserTool

__all__ = [
    "BUILT_IN_TOOL_NAMES",
    "QUERY_TOOL_NAMES",
    "TOOL_TYPES",
    "UNRESERVED_INSPECTION_TOOLS",
    "UserTool",
    "build_tool",
    "get_tool_class",
]

_INSPECTION_TOOLS = ("container_status", "largest_folders", "log_context", "top_processes", "unit_status")
"""Listed here, since querying the check types would import all of them."""
BUILT_IN_TOOL_NAMES = frozenset(("check_history", "past_incidents", *_INSPECTION_TOOLS))
QUERY_TOOL_NAMES = frozenset(("list_changes", "list_events", "metric_history", "search_logs"))
"""Built in but not reserved, because a configuration for release 0.2.0 may use these names."""
UNRESERVED_INSPECTION_TOOLS = frozenset(
    (
        "dns_response",
        "flow_run_logs",
        "job_output",
        "prometheus_series",
        "raid_status",
        "smart_report",
        "sql_rows",
        "temperatures",
    )
)
"""Not reserved either: a `[tools.NAME]` table of the same name replaces one."""

_KINDS = ("command", "url", "function")
TOOL_TYPES = {kind: kind for kind in _KINDS} | {"http": "url", "python": "function"}
"""The values of `type`, which is optional, but accepted for consistency with checks."""


def build_tool(name: str, table: Table) -> UserTool:
    """Validate a `[tools.NAME]` table without running user code. Raise `ConfigError` if it is invalid."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ConfigError(f"tools.{name}: a tool name must have 1 to 64 of the characters A-Z a-z 0-9 _ -")
    if name in BUILT_IN_TOOL_NAMES:
        raise ConfigError(f"tools.{name}: this name is reserved for a built-in tool")
    kinds = [kind for kind in _KINDS if kind in table]
    if len(kinds) != 1:
        raise ConfigError(f"tools.{name}: set exactly one of the keys command, url and function")
    (kind,) = kinds
    if TOOL_TYPES.get(str(normalize_case(table.get("type", kind)))) != kind:
        suggestion = format_suggestion("", (alias for alias in TOOL_TYPES if TOOL_TYPES[alias] == kind))
        raise ConfigError(f"tools.{name}.type: does not match the key {kind}{suggestion}")
    fields = {key: value for key, value in table.items() if key != "type"}
    return validate_table(get_tool_class(kind), fields, "tools", name)


def get_tool_class(kind: str) -> type[UserTool]:
    return import_module(f".{kind}", __name__).TOOL

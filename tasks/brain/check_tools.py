"""The LLM tools that inspect checks. They accept configured names, never a path or a command."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

from ...models.common.times import HOUR, get_utc_now
from ...models.intake.settings import EXTERNAL_TYPE
from ...store import Db
from ...store.checks import states
from ..checks import Check, InspectionTool, ProbeContext
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .evidence import EvidenceReader, format_json_lines
from .history_normalization import build_normalizer, normalize_check_history
from .query_tools import build_query_tools, require_check_name
from .user_tools import build_user_tools

MAX_LISTED_NAMES = 20

_CHECK_PARAMETER = {"check": {"type": "string", "description": "The check's name.", "maxLength": 100}}
_HOURS_PARAMETER = {
    "hours": {"type": "integer", "description": "Default: 24.", "minimum": 1, "maximum": 24 * 90}
}
_PART_DESCRIPTION = "The `part` of an alert or reading. Omit it for everything that the check covers."
_PART_PARAMETER = {"part": {"type": "string", "description": _PART_DESCRIPTION, "maxLength": 1000}}


def build_all_tools(runtime: Runtime, *, is_urgent: bool = False) -> list[Tool]:
    """Return the built-in tools, followed by the user's tools."""
    return [
        *build_check_tools(runtime),
        *build_query_tools(runtime),
        *build_user_tools(runtime, is_urgent=is_urgent),
    ]


def build_check_tools(runtime: Runtime, only: Mapping[str, Check] | None = None) -> list[Tool]:
    """Return the history and incident tools, and the inspection tool of each check type that has one."""
    checks = runtime.resolved.checks if only is None else only
    checks_by_tool: dict[InspectionTool, dict[str, Check]] = defaultdict(dict)
    for name, check in checks.items():
        if check.inspection_tool and runtime.is_local("checks", name):
            checks_by_tool[check.inspection_tool][name] = check

    def open_reader(db: Db, check: str) -> EvidenceReader:
        require_check_name(check, [*checks, *states.list_names(db, EXTERNAL_TYPE)] if only is None else only)
        return EvidenceReader(db, runtime.config.timezone, get_utc_now())

    def get_history(check: str, hours: int = 24) -> str:
        with runtime.store.read_transaction() as db:
            reader = open_reader(db, check)
            return format_json_lines(
                *reader.get_state(check),
                *reader.list_events(check, hours * HOUR, limit=12),
                *reader.list_history(check, hours * HOUR, max_points=24),
            )

    def get_past_incidents(check: str) -> str:
        with runtime.store.read_transaction() as db:
            reader = open_reader(db, check)
            return format_json_lines(*reader.list_incidents(check, 8), *reader.list_diagnoses(check, 3))

    return [
        Tool(
            "check_history",
            "Any check's latest reading, its recent events, and its failures and metrics over time.",
            build_input_schema(_CHECK_PARAMETER, _HOURS_PARAMETER),
            get_history,
            normalize_result=build_normalizer(normalize_check_history, checks),
        ),
        Tool(
            "past_incidents",
            "A check's earlier incidents with the user's notes, and its earlier diagnoses.",
            build_input_schema(_CHECK_PARAMETER),
            get_past_incidents,
        ),
        *(
            Tool(
                spec.name,
                f"{spec.description} For the checks: {_format_names(supported)}.",
                build_input_schema(_CHECK_PARAMETER, _PART_PARAMETER),
                partial(_inspect_check, runtime, supported),
            )
            for spec, supported in checks_by_tool.items()
            if spec.name not in runtime.config.tools
        ),
    ]


def build_dry_probe(runtime: Runtime, name: str) -> ProbeContext:
    zone = runtime.config.timezone
    return ProbeContext(name, get_utc_now(), runtime.home, runtime.store, zone, dry_run=True)


def _inspect_check(runtime: Runtime, supported: Mapping[str, Check], /, check: str, part: str = "") -> str:
    require_check_name(check, supported)
    return supported[check].inspect_target(build_dry_probe(runtime, check), part)


def _format_names(names: Collection[str]) -> str:
    omitted = len(names) - MAX_LISTED_NAMES
    return ", ".join(list(names)[:MAX_LISTED_NAMES]) + (f" and {omitted} more" if omitted > 0 else "")

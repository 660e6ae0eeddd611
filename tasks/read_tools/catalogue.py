"""Lists the read tools. Each is a thin adapter over `tasks/operations/` or `tasks/queries/`."""

from collections.abc import Collection
from dataclasses import replace

from ...models.notifications.audience import Audience
from ..brain.query_tools import define_query_tools
from ..runtime.context import Runtime
from ..tools.tool import Tool
from .briefing import build_briefing_tool
from .events import build_events_tool
from .incidents import build_incident_tools
from .messages import build_message_tools
from .status import build_status_tools


def build_read_tools(
    runtime: Runtime,
    *,
    include_private: bool,
    deployments: Collection[str] = (),
    audience: Audience | None = None,
) -> list[Tool]:
    """Return the read tools. Call them with `execute_tool`, which validates, masks and truncates.

    `include_private` adds the items and errors of private collectors. `deployments` are the names whose
    paused state `explain` reports. `search_logs` is offered only if this host has a log check.
    `audience` limits the notifications and commitments. Without it and `include_private`, those of direct
    messages and of `briefing.channel` are omitted.
    """
    if audience is None and not include_private:
        audience = Audience(
            channels=frozenset(runtime.config.routes).difference([runtime.config.briefing.channel])
        )
    query_tools = {tool.name: tool for tool in define_query_tools(runtime)}
    return [
        *build_status_tools(runtime, include_private, deployments, audience),
        *build_incident_tools(runtime),
        replace(
            query_tools["metric_history"],
            name="get_metric_history",
            description="A check's metrics over time, as CSV. Default: the last hour.",
        ),
        *(query_tools[name] for name in ("search_logs", "list_changes") if name in query_tools),
        build_events_tool(runtime, deployments, audience),
        *build_message_tools(runtime, audience),
        build_briefing_tool(runtime, include_private),
    ]

"""The tool `list_events`."""

from collections.abc import Collection
from functools import partial

from ...models.common.times import get_utc_now
from ...models.events import EVENT_CATEGORIES, Event
from ...models.notifications.audience import Audience
from ..brain.query_tools import TIME_PARAMETER, parse_time
from ..operations.events import list_events
from ..operations.messages import redact_events
from ..operations.why import explain_name
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .output import ID_PARAMETER, NAME_PARAMETER, Record, format_page, format_record, shorten_field

MAX_EVENTS, MAX_SUBJECTS = 50, 5


def build_events_tool(runtime: Runtime, deployments: Collection[str], audience: Audience | None) -> Tool:
    parameters = {
        "check": NAME_PARAMETER | {"description": "Only events about this check, channel or deployment."},
        "type": NAME_PARAMETER | {"description": f"A prefix: {', '.join(sorted(EVENT_CATEGORIES))}."},
        "since": TIME_PARAMETER,
        "until": TIME_PARAMETER,
        "before_id": ID_PARAMETER,
    }
    return Tool(
        "list_events",
        "Pulse's event log, newest first: alerts, deliveries (`notice`), changes, anomalies and runs.",
        build_input_schema({}, parameters),
        partial(_format_events, runtime, deployments, audience),
    )


def serialize_event(event: Event) -> Record:
    """Omit `event.data`, which may hold a whole report."""
    return {
        "time": event.time,
        "type": event.type,
        "about": [shorten_field(subject) for subject in event.subjects[:MAX_SUBJECTS]],
        "text": shorten_field(event.text),
    }


def _format_events(
    runtime: Runtime,
    deployments: Collection[str],
    audience: Audience | None,
    /,
    check: str = "",
    type: str = "",
    since: str = "",
    until: str = "",
    before_id: int = 0,
) -> str:
    zone = runtime.config.timezone
    events = list_events(
        runtime,
        MAX_EVENTS + 1,
        types=[type] if type else (),
        about=check or None,
        since=parse_time(since, zone),
        until=parse_time(until, zone),
        before_id=int(before_id) or None,
    )
    if check and not events:  # reject an unknown name
        explain_name(runtime, check, get_utc_now(), deployments=deployments, last=1)
    events = redact_events(runtime, events, audience)
    lines = [format_record(serialize_event(event), zone) for event in events[:MAX_EVENTS]]
    page = format_page(
        lines, lambda line_count: f"before_id={events[line_count - 1].id}", has_more=len(events) > MAX_EVENTS
    )
    return page or "No event matches."

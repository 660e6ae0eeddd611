"""The MCP tools that change something. Actions are deliberately absent: only a person approves one."""

from collections.abc import Collection

from ...models.common.base import PulseError
from ...models.common.times import DAY, format_duration, get_utc_now
from ...models.notifications.plain_message import MAX_TEXT_LENGTH, MAX_TITLE_LENGTH, SEVERITIES
from ..operations import incidents, notifications
from ..read_tools.output import NAME_PARAMETER
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema

ACTOR = "MCP"
MAX_SNOOZE = 7 * DAY

_TARGET = {"name": NAME_PARAMETER | {"description": "A check's name, or an open incident's number."}}


def build_write_tools(runtime: Runtime, permissions: Collection[str]) -> list[Tool]:
    """Return the tool of each of `permissions`, the values of `mcp_server.allow`."""

    def acknowledge_incident(name: str, note: str = "") -> str:
        return incidents.acknowledge_incident(runtime, name, note, now=get_utc_now(), by=ACTOR)

    def snooze_incident(name: str, duration: str = "") -> str:
        period = incidents.parse_snooze_duration(duration)
        if period and period > MAX_SNOOZE:
            raise PulseError(f"`duration` must be at most {format_duration(MAX_SNOOZE)}")
        return incidents.snooze_incident(runtime, name, period, now=get_utc_now(), by=ACTOR)

    def send_notification(**fields: str) -> str:
        return notifications.queue_plain_message(runtime, fields, now=get_utc_now(), by=ACTOR).summary

    note = {"type": "string", "maxLength": incidents.MAX_NOTE_LENGTH}
    duration = {"type": "string", "maxLength": 40, "description": "Like 30m. Default: 1h. `off` ends it."}
    message_options = {
        "title": {"type": "string", "maxLength": MAX_TITLE_LENGTH},
        "severity": {"type": "string", "enum": list(SEVERITIES)},
        "channel": {"type": "string", "enum": list(runtime.config.routes)},
    }
    tools = {
        "acknowledge": Tool(
            "acknowledge_incident",
            "Acknowledge an open incident, which stops its reminders.",
            build_input_schema(_TARGET, {"note": note}),
            acknowledge_incident,
        ),
        "snooze": Tool(
            "snooze_incident",
            "Silence a check's open incident for a duration or, if it has none, the check.",
            build_input_schema(_TARGET, {"duration": duration}),
            snooze_incident,
        ),
        "notify": Tool(
            "send_notification",
            "Send the user a plain-text message. It opens no incident.",
            build_input_schema({"text": {"type": "string", "maxLength": MAX_TEXT_LENGTH}}, message_options),
            send_notification,
        ),
    }
    return [tool for permission, tool in tools.items() if permission in permissions]

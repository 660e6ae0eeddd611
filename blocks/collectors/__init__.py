"""The briefing's collectors. `get_collector_class` imports only the module of the requested `type`."""

from importlib import import_module

lazy from .base import Collector

COLLECTOR_TYPES = {
    "clickup": "ClickUpCollector",
    "command": "CommandCollector",
    "gworkspace": "GWorkspaceCollector",
    "ics": "IcsCollector",
    "imap": "ImapCollector",
    "m365": "M365Collector",
    "markdown": "MarkdownCollector",
    "python": "PythonCollector",
}


def get_collector_class(name: str) -> type[Collector]:
    return getattr(import_module(f".{name}", __package__), COLLECTOR_TYPES[name])

"""An entry of the event log."""

from datetime import datetime

from .common.base import Model
from .common.masking import MaskedData

EVENT_CATEGORIES = frozenset({
    "action",
    "alert", "anomaly", "audit", "brain", "breaker", "briefing", "change", "chat", "check", "cleanup",
    "clock", "collector", "config", "curate", "digest", "files", "handler", "heartbeat", "hub",
    "incident", "intake", "label", "log", "mcp", "nag", "notice", "peer", "ping", "prefect",
    "run", "scoring", "switch", "task", "upkeep", "vault", "watch", "watchdog", "web",
})  # fmt: skip
"""The first component of every event type."""


class Event(Model):
    id: int
    type: str
    """Dotted, such as `alert.opened`."""
    time: datetime
    subjects: tuple[str, ...]
    """The checks, channels or deployments that the event is about."""
    text: str
    """A human-readable sentence."""
    data: MaskedData

"""Pulse: monitoring and alerting that calls an LLM only when a problem needs one."""

from typing import TYPE_CHECKING, Any

# Lazy, because every command imports this file and most need none of these.
lazy from .blocks.hub_client import HubClient, HubError
lazy from .deployments.local.embedded import PulseBrain
lazy from .deployments.local.embedded_registry import PulseRegistry
lazy from .models.common.base import PulseError
lazy from .models.common.home import Home as _Home
lazy from .models.relevance.escalation import EscalationDecision
lazy from .models.relevance.module import Module
lazy from .models.relevance.scores import Score
lazy from .models.signals.event import SignalEvent
lazy from .tasks.config.extensions import BrainTask, CheckType, PulseCheck
lazy from .tasks.orchestration.environment import prepare_environment as _prepare_environment

if TYPE_CHECKING:
    from .blocks.brain import Brain

__all__ = [
    "Brain",
    "BrainTask",
    "CheckType",
    "EscalationDecision",
    "HubClient",
    "HubError",
    "Module",
    "PulseBrain",
    "PulseCheck",
    "PulseError",
    "PulseRegistry",
    "Score",
    "SignalEvent",
]


def __getattr__(name: str) -> Any:
    """Import `Brain` on first use, after the environment variables that Prefect reads on import are set."""
    if name != "Brain":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _prepare_environment(_Home.from_environment())
    from .blocks.brain import Brain

    return Brain

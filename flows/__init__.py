"""Prefect flows. Each one only lists its steps, which are implemented in `tasks`."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..models.common.home import Home
from ..tasks.orchestration.environment import prepare_environment

prepare_environment(Home.from_environment())  # a script may import a flow before anything else


@dataclass(frozen=True)
class RunContext:
    """The runner's inputs to a flow. Unlike flow parameters, they cannot be set through the API."""

    is_monitor_run: bool = False
    """The alert pipeline runs in this process, and this `pulse` run reports its status."""
    scheduled: bool = False
    """A schedule started this run, not a user or a program."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Set when the run is cancelled or Pulse stops. A thread cannot be killed, so long flows poll it."""
    claim: Callable[[], bool] = lambda: True
    """Called before the flow's function. Returns False if the fallback has already taken this run."""


current_run_context: ContextVar[RunContext] = ContextVar("pulse-run-context")

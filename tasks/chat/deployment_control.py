"""The interfaces through which chat pauses and runs deployments, which are defined in a higher layer."""

from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

from ...store import Db

type DeploymentRunner = Callable[[str], None]
"""Runs the named deployment, and returns when the run has ended."""


class DeploymentControl(Protocol):
    def list_names(self) -> list[str]: ...

    def resolve_name(self, name: str) -> str:
        """Return the canonical spelling of `name`. Raise `PulseError` if there is no such deployment."""
        ...

    def set_paused(self, db: Db, name: str, *, paused: bool, by: str, duration: timedelta | None) -> str:
        """Return the reply to the user, or raise `PulseError`. `by` completes "was paused from"."""
        ...

"""The `digest` flow, which the morning briefing and the evening summary share."""

from typing import Literal

from ..models.common.run_result import RunResult
from ..tasks.runtime.context import Runtime
from ..tasks.schedules.digest import run_digest
from . import RunContext, current_run_context
from ._flow import pulse_flow


@pulse_flow("digest")
def digest(part: Literal["morning", "evening"]) -> RunResult:
    """Send a summary of what is new since the last digest, if anything is.

    Args:
        part: Whether to send the morning briefing or the evening summary.
    """
    return run_digest(Runtime.get_current(), part, scheduled=current_run_context.get(RunContext()).scheduled)

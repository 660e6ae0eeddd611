"""The briefing's preflight and secretary tasks. Their state messages never contain an item's content."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.common.base import PulseError
from ...models.common.run_result import RunResult
from ...models.common.times import get_utc_now
from ...models.deployment_names import BRIEFING
from ...store.briefing.state import load_briefing_state
from ...utils.threads import run_in_thread
from ..brain.meter import get_brain
from ..orchestration.task import task
from ..runtime.context import Runtime
from .collector_run import BriefingContext, CollectorRun
from .composer import BriefingResult, compose_briefing


@dataclass(frozen=True)
class LlmCheckResult(RunResult):
    error: ModelCallError | None = None
    """Set if the secretary should not call the LLM."""


def create_context(
    runtime: Runtime, force: bool = False, scheduled: bool = False, stop: threading.Event | None = None
) -> BriefingContext:
    """Return the context of today's briefing. Raise `PulseError` if no collector is configured."""
    setup = runtime.resolved
    if not setup.config.collectors:
        raise PulseError("the briefing is disabled: pulse.toml has no [collectors.NAME] section")
    day = get_utc_now().astimezone(setup.config.timezone).date()
    return BriefingContext(runtime, setup, day, force, scheduled, stop or threading.Event())


@task("preflight")
def run_preflight(runs: Sequence[CollectorRun]) -> RunResult:
    futures = {run.name: run_in_thread(run.run_preflight) for run in runs}
    summary = "; ".join(f"{name} {future.result()}" for name, future in futures.items())
    return RunResult("Completed", f"{summary}.")


@task("preflight: LLM")
def check_llm(context: BriefingContext) -> LlmCheckResult:
    """Verify the LLM endpoint, at no cost. The collectors do not depend on this task."""
    with context.runtime.store.read_transaction() as db:
        if load_briefing_state(db).day == context.day and not context.force:
            return LlmCheckResult("Skipped", "The LLM was checked for today's first briefing.")
    try:
        return LlmCheckResult(
            "Completed", f"{get_brain(context.runtime).verify_connection(BRIEFING)} is available."
        )
    except ModelCallError as error:
        # After any other error the call is still attempted: the server may only lack the free endpoints.
        is_fatal = error.reason in (
            ModelErrorReason.UNAUTHORIZED,
            ModelErrorReason.NO_CREDIT,
            ModelErrorReason.UNREACHABLE,
            ModelErrorReason.TIMEOUT,
        )
        state_name = "Failed" if error.reason.is_failure else "Skipped"
        return LlmCheckResult(state_name, f"LLM unavailable: {error}.", error if is_fatal else None)


@task("secretary")
def run_secretary(
    context: BriefingContext, runs: Sequence[CollectorRun], llm_error: ModelCallError | None
) -> BriefingResult:
    if context.stop.is_set():
        return BriefingResult("Stopped", "Nothing was sent: the run was stopped.")
    return compose_briefing(context, [run.window for run in runs if run.window], llm_error)

"""The tasks of the `scoring` flow. The scoring process must not import this module, which loads Prefect."""

from collections.abc import Callable
from contextlib import ExitStack
from threading import Event
from time import monotonic

from ...models.common.base import PulseError
from ...models.common.text import format_count
from ...models.common.times import get_utc_now
from ...models.relevance.scores import ScoringResult
from ...models.signals.event import SignalEvent
from ..orchestration.task import task
from ..pool import is_deployed
from ..runtime.context import Runtime
from ..signals.ingest import enqueue_signals
from ..triage import run_triage
from .escalation import escalate_signals, list_modules_in_cooldown
from .service import CRASHES_BEFORE_PRIORS, ScoringService, has_work, is_paused

MAX_SIGNALS = 10_000
POLL_INTERVAL_S, PUBLISH_INTERVAL_S, MAX_RUN_DURATION_S = 0.25, 10, 3600


@task("enqueue-signals")
def add_signals(signals: list[SignalEvent]) -> int:
    """Enqueue `signals`, and return how many match a module."""
    if len(signals) > MAX_SIGNALS:
        raise PulseError(f"`signals` has {len(signals):,} items; the maximum is {MAX_SIGNALS:,}")
    with (runtime := Runtime.get_current()).store.write_transaction() as db:
        return enqueue_signals(db, runtime.resolved, signals, get_utc_now())


@task("score-signals")
def score_signals(linger: bool, stop: Event, publish_artifacts: Callable[[], None]) -> str:
    """Wait until the queue is scored. Return the last crash if even scoring by priors failed, else ""."""
    runtime, crash, started_at, publish_at = Runtime.get_current(), "", monotonic(), 0.0
    with ExitStack() as stack:
        service = runtime.find_service(ScoringService)
        if not service and not is_deployed(runtime):  # in a work pool, the main host scores
            service = ScoringService(runtime, linger_s=0)
            service.start()
            stack.callback(run_triage, runtime, wait_for_batch=False)
            stack.callback(escalate_signals, runtime, gather=False)
            stack.callback(service.stop)
        while (linger and service and service.is_scoring) or (has_work(runtime) and not is_paused(runtime)):
            if service and service.crash_count > CRASHES_BEFORE_PRIORS:
                crash = service.last_crash
                break
            if stop.wait(POLL_INTERVAL_S) or (elapsed_s := monotonic() - started_at) > MAX_RUN_DURATION_S:
                break
            if linger and elapsed_s >= publish_at:
                publish_artifacts()
                publish_at = elapsed_s + PUBLISH_INTERVAL_S
    # While the process runs, the lingering run updates the artifacts, and newer ones would hide those.
    if linger or not (service and service.is_scoring):
        publish_artifacts()
    return crash


@task("summarize-scoring")
def summarize_scoring(signal_count: int, matched_count: int, crash: str) -> ScoringResult:
    runtime, total = Runtime.get_current(), format_count(signal_count, "signal")
    parts = [f"{matched_count:,} of {total} matched a module."] if signal_count else []
    if crash:
        parts.append(f"{crash} No signal is lost.")
    elif is_paused(runtime):
        parts.append("The signals stay queued, because scoring is paused.")
    else:
        parts.append("Some signals are still queued." if has_work(runtime) else "All signals are scored.")
        deferred = list_modules_in_cooldown(runtime)
        parts += (f"{name} is in its cooldown; its decision is deferred." for name in deferred)
    return ScoringResult("Failed" if crash else "Completed", " ".join(parts), matched_count)

"""The `scoring` flow. The models run in a child process, whose progress it reports."""

from ..models.deployment_names import SCORING
from ..models.relevance.scores import ScoringResult
from ..models.signals.event import SignalEvent
from ..tasks.relevance.artifacts import build_panels
from ..tasks.relevance.run import add_signals, score_signals, summarize_scoring
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow


@pulse_flow(SCORING)
def scoring(signals: list[SignalEvent] | None = None, linger: bool = False) -> ScoringResult:
    """Score the queued signals, train on new labels, and publish scores and learning curves.

    Args:
        signals: Signals to enqueue first, such as those of the source `network`.
        linger: Keep running for as long as the scoring process does. Pulse sets this in its own runs.
    """
    runtime, dashboard = Runtime.get_current(), get_run_dashboard()
    stop = current_run_context.get(RunContext()).stop
    matched_count = add_signals(signals) if signals else 0
    crash = score_signals(linger, stop, lambda: publish_panels(dashboard, build_panels(runtime)))
    return summarize_scoring(len(signals or ()), matched_count, crash)

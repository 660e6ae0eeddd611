"""The `briefing` flow: preflight, the collectors in parallel, and the secretary."""

from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..models.deployment_names import BRIEFING
from ..tasks.briefing.circuit_breaker import reset_breaker
from ..tasks.briefing.collector_run import BriefingContext, CollectorRun
from ..tasks.briefing.composer import BriefingResult
from ..tasks.briefing.diagnostics import COLUMNS, get_collector_statuses
from ..tasks.briefing.run import check_llm, create_context, run_preflight, run_secretary
from ..tasks.orchestration.artifacts import Panel, build_table_panel
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow


@pulse_flow(BRIEFING)
def briefing(force: bool = False, reset: str | None = None) -> BriefingResult:
    """Collect and classify today's items, and send the briefing unless it is unchanged.

    Args:
        force: Collect again even if today's window exists.
        reset: The name of a collector whose circuit breaker to reset first.
    """
    runtime, run_context = Runtime.get_current(), current_run_context.get(RunContext())
    if reset:
        with runtime.store.write_transaction() as db:
            reset_breaker(runtime, db, reset, get_utc_now(), by="a briefing run")
    result = run_briefing(create_context(runtime, force, run_context.scheduled, run_context.stop))
    publish_panels(get_run_dashboard(), _build_panels(runtime, result.markdown))
    return result


def run_briefing(context: BriefingContext) -> BriefingResult:
    """Run the task graph, with or without a flow run."""
    runs = [CollectorRun(context, name) for name in context.setup.config.collectors]
    llm_check = check_llm.submit(context)
    preflight = run_preflight.submit(runs)
    preflight.get_result()  # preflight loads the collectors, which define their retries
    collectors = [run.submit_task(wait_for=[preflight]) for run in runs]
    llm_error = llm_check.get_result().error
    return run_secretary.submit(context, runs, llm_error, wait_for=[llm_check, *collectors]).get_result()


def _build_panels(runtime: Runtime, markdown: str) -> list[Panel]:
    with runtime.store.read_transaction() as db:
        statuses = get_collector_statuses(db, runtime.config).values()
    cells = (status.format_cells(runtime.config, redact_private=True) for status in statuses)
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in cells]
    hint = "To close a circuit breaker, run the briefing with `reset` set to the collector's name."
    panels = [build_table_panel("pulse-collectors", f"{format_count(len(rows), 'collector')}. {hint}", rows)]
    if markdown:
        panels.append(Panel("briefing", "markdown", "The briefing.", markdown, fingerprint=markdown))
    return panels

"""The `curate` flow."""

from ..models.common.base import PulseError
from ..models.common.run_result import RunResult
from ..models.deployment_names import CURATE
from ..tasks.curate.run import CurateRun
from ..tasks.orchestration.artifacts import build_table_panel
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow


@pulse_flow(CURATE)
def curate(dry_run: bool = False) -> RunResult:
    """Summarize finished Claude Code transcripts as linked notes in the vault.

    Args:
        dry_run: Only report the number of due transcripts and their maximum cost.
    """
    run, stop = CurateRun(Runtime.get_current(), dry_run=dry_run), current_run_context.get(RunContext()).stop
    try:
        backlog = run.find_backlog()
        result = run.estimate_backlog(backlog) if dry_run else run.process_backlog(backlog, stop)
    except PulseError as error:
        result = RunResult("Failed", f"Curating stopped: {error}.")
    run.record_result(result)
    if rows := [{"Note": note.path, "Summary": note.takeaways.summary} for note in run.written_notes]:
        publish_panels(get_run_dashboard(), [build_table_panel("pulse-curated", "Notes of this run.", rows)])
    return result

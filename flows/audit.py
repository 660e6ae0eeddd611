"""The `audit` flow."""

from ..models.common.run_result import RunResult
from ..models.common.times import get_utc_now
from ..models.deployment_names import AUDIT
from ..tasks.audit.run import build_report, publish_report
from ..tasks.orchestration.artifacts import build_table_panel
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow


@pulse_flow(AUDIT)
def audit() -> RunResult:
    """Review the past week and propose changes. Send nothing if there are no findings."""
    runtime = Runtime.get_current()
    report = build_report(runtime, get_utc_now())
    result = publish_report(runtime, report, scheduled=current_run_context.get(RunContext()).scheduled)
    panel = build_table_panel("pulse-audit", f"{report.title}.", report.to_rows())
    publish_panels(get_run_dashboard(), [panel])
    return result

"""The `cleanup` flow."""

from ..models.cleanup import CleanupResult
from ..models.deployment_names import CLEANUP
from ..tasks.cleanup.caches import find_caches
from ..tasks.cleanup.run import clean_cache, record_reports
from ..tasks.orchestration.artifacts import build_table_panel
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow


@pulse_flow(CLEANUP)
def cleanup(dry_run: bool = False) -> CleanupResult:
    """Measure the caches of developer tools, and delete unused files from those in `cleanup.delete`.

    Args:
        dry_run: Delete no files and send no notification.
    """
    runtime, scheduled = Runtime.get_current(), current_run_context.get(RunContext()).scheduled
    settings = runtime.config.cleanup
    reports = [clean_cache(runtime, cache, dry_run=dry_run) for cache in find_caches(settings, runtime.home)]
    result = record_reports(runtime, reports, dry_run=dry_run, scheduled=scheduled)
    if rows := [
        {"Cache": report.name, "Directory": report.path, "Usage": report.format_summary(settings.older_than)}
        for report in reports
    ]:
        publish_panels(get_run_dashboard(), [build_table_panel("pulse-caches", "Cache disk usage.", rows)])
    return result

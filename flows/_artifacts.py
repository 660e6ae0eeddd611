"""A flow run's artifacts. An API error only prevents their display."""

from collections.abc import Sequence

from prefect.context import FlowRunContext
from prefect.logging import get_run_logger

from ..tasks.orchestration.artifacts import Dashboard, Panel
from ..tasks.orchestration.client import format_api_error, get_run_client


def get_run_dashboard() -> Dashboard | None:
    """Return the current flow run's dashboard, or None outside a flow run."""
    run, client = FlowRunContext.get(), get_run_client()
    return Dashboard(client, run.flow_run.id) if client and run and run.flow_run else None


def publish_panels(
    dashboard: Dashboard | None, panels: Sequence[Panel], *, include_volatile: bool = True
) -> None:
    try:
        if dashboard:
            dashboard.publish_panels(panels, include_volatile=include_volatile)
    except Exception as error:
        get_run_logger().debug("The artifacts were not updated: %s", format_api_error(error))

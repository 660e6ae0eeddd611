"""The `intake` flow."""

from typing import Any, cast

from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext

from ..models.common.times import get_utc_now
from ..models.deployment_names import INTAKE
from ..tasks.intake.ingest import reconcile_alerts
from ..tasks.intake.run_recovery import IntakeResult, ingest_run, mask_run_body
from ..tasks.pipeline import AlertPipeline
from ..tasks.runtime.context import Runtime
from ..tasks.triage import run_triage
from ._flow import pulse_flow


@pulse_flow(INTAKE)
def intake(body: dict[str, Any] | str | None = None, source: str | None = None) -> IntakeResult:
    """Create incidents from another tool's alerts. Without a body, send the reminders that are due.

    Args:
        body: A webhook body of Alertmanager, Grafana or Uptime Kuma, a Prefect event, or an object with
            `name`, and optionally `status`, `severity`, `message` and `labels`.
        source: The prefix of the incident names. Default: derived from the format of `body`.
    """
    runtime = Runtime.get_current()
    if body is None and source is None:
        reconcile_alerts(runtime, get_utc_now())
        result = IntakeResult("Reconciled", "No body was passed; reconciled the open external alerts.")
    else:
        result = ingest_run(runtime, body, source)
    if not runtime.find_service(AlertPipeline):
        run_triage(runtime, wait_for_batch=False)
    if (context := FlowRunContext.get()) and context.flow_run:
        mask_run_body(cast(SyncPrefectClient, context.client), context.flow_run, result)
    return result

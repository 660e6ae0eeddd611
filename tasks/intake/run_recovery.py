"""Ingests payloads that arrive as `intake` flow runs. Prefect has accepted them, so none may be lost."""

from datetime import UTC, datetime

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed

from ...models.common.run_result import RunResult
from ...models.common.times import get_utc_now
from ...models.deployment_names import INTAKE
from ...models.intake.payloads import InvalidPayloadError, mask_body
from ..orchestration.environment import TAG
from ..runtime.context import Runtime
from .ingest import CapacityExceededError, ingest_alerts

_BATCH_SIZE = 50
_MASKED_TAGS = {"Taken": "masked-taken", "Refused": "masked-refused"}
"""Marks a run whose body was replaced by a masked copy, by the name of its final state."""


class IntakeResult(RunResult):
    @property
    def is_failed(self) -> bool:
        """`Refused` is a failed state too, but unlike `Failed` it is not retried."""
        return self.state_name in ("Failed", "Refused")


def ingest_run(
    runtime: Runtime, body: object, source: str | None, run: FlowRun | None = None
) -> IntakeResult:
    """Ingest the payload of `run`, by default the current flow run."""
    if run is None and (context := FlowRunContext.get()):
        run = context.flow_run
    for state_name, tag in _MASKED_TAGS.items():
        if run and tag in run.tags:  # masked labels would identify a different alert
            return IntakeResult(state_name, "This run's body was already processed.")
    due = run.expected_start_time if run else None
    sent_at = datetime.fromtimestamp(due.timestamp(), UTC) if due else None  # Prefect's is a Pendulum type
    try:
        receipt = ingest_alerts(runtime, body, source, get_utc_now(), sent_at)
    except InvalidPayloadError as error:
        return IntakeResult("Refused", str(error))
    except CapacityExceededError as error:
        return IntakeResult("Failed", f"{error}; this run will be retried")
    # Not `Completed`, or an automation on completed runs would trigger itself.
    return IntakeResult("Taken", receipt.message)


def mask_run_body(client: SyncPrefectClient, run: FlowRun, result: IntakeResult) -> None:
    """Mask the body in the parameters that Prefect stores, unless `result` requires a retry of `run`."""
    body = run.parameters.get("body")
    if (tag := _MASKED_TAGS.get(result.state_name)) and (masked := mask_body(body)) != body:
        client.update_flow_run(run.id, parameters=run.parameters | {"body": masked}, tags={*run.tags, tag})


def recover_lost_runs(runtime: Runtime, client: SyncPrefectClient) -> None:
    """Retry the runs that crashed, or failed on an unavailable database or the limit of open alerts."""
    state_filter = filters.FlowRunFilterState(
        type=filters.FlowRunFilterStateType(any_=[StateType.CRASHED, StateType.FAILED]),
        name=filters.FlowRunFilterStateName(any_=["Crashed", "Failed"]),
    )
    deployment_filter = filters.DeploymentFilter(
        name=filters.DeploymentFilterName(any_=[INTAKE]), tags=filters.DeploymentFilterTags(all_=[TAG])
    )
    for run in client.read_flow_runs(
        flow_run_filter=filters.FlowRunFilter(state=state_filter),
        deployment_filter=deployment_filter,
        sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        limit=_BATCH_SIZE,
    ):
        if run.parameters.get("body") is not None:
            result = ingest_run(runtime, run.parameters["body"], run.parameters.get("source"), run)
        else:
            result = IntakeResult("Refused", (run.state and run.state.message) or "")
        mask_run_body(client, run, result)
        if (name := result.state_name) != "Failed":
            create_state = Failed if result.is_failed else Completed
            client.set_flow_run_state(run.id, create_state(name=name, message=result.message), force=True)

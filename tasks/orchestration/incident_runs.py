"""Represents open incidents as failed flow runs, the only problems that Prefect's dashboard shows."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import FlowRunCreate, LogCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.exceptions import ObjectNotFound

from ...models.common.text import format_count, truncate_text
from ...models.common.times import HOUR, MINUTE
from ...models.deployment_names import INCIDENT_FLOW
from ...models.incidents.incident import Incident
from .environment import TAG

MAX_INCIDENT_RUNS = 20
MAX_RUN_AGE = 12 * HOUR
"""The dashboard shows the past day by default, so the run of a long incident is replaced by a newer one."""
START_TIME_OFFSET = MINUTE
"""The dashboard's time range ends at the start of the current minute, so a run is dated this much earlier."""
MAX_DETAILS_LENGTH = 1000
INITIAL_STATE, OPEN_STATE, RESOLVED_STATE = "Opening", "Incident", "Resolved"
"""A state's name ends its event's name, so automations on `Failed` and `Completed` do not match these."""


@dataclass(frozen=True)
class IncidentRun:
    incident_id: int | None
    """None for the run that counts the incidents beyond `MAX_INCIDENT_RUNS`."""
    name: str
    message: str
    details: str = field(default="", compare=False)
    """The incident's text, for the run's log. A change does not replace the run."""


def build_incident_runs(incidents: Sequence[Incident], get_url: Callable[[int], str]) -> list[IncidentRun]:
    """Return a run for each of the most severe `incidents`, and one that counts the others."""
    ordered = sorted(incidents, key=lambda incident: (-incident.severity.rank, incident.id))
    # The messages have no text from checks or logs, because Prefect may render them as Markdown.
    runs = [
        IncidentRun(
            incident.id,
            f"#{incident.id} {incident.check}",
            f"Incident #{incident.id} is open, with severity {incident.severity}: {get_url(incident.id)}",
            truncate_text(incident.message, MAX_DETAILS_LENGTH),
        )
        for incident in ordered[:MAX_INCIDENT_RUNS]
    ]
    if others := ordered[MAX_INCIDENT_RUNS:]:
        message = f"{format_count(len(others), 'more open incident')}, such as {get_url(others[0].id)}"
        runs.append(IncidentRun(None, "other incidents", message))
    return runs


def reconcile_incident_runs(
    client: SyncPrefectClient, desired_runs: Sequence[IncidentRun], open_ids: Collection[int], now: datetime
) -> None:
    """Make the failed incident runs match `desired_runs`. `open_ids` are the IDs of all open incidents."""
    obsolete_runs = _read_unresolved_runs(client)
    for desired in desired_runs:
        if current := next((run for run in obsolete_runs if _is_current(run, desired, now)), None):
            obsolete_runs.remove(current)
        else:
            _create_run(client, desired, now)
    # Last, so that the dashboard never looks healthy while a run is being replaced.
    for run in obsolete_runs:
        incident_id = run.parameters.get("incident_id")
        with suppress(ObjectNotFound):
            if incident_id is None or incident_id in open_ids:
                client.delete_flow_run(run.id)
            else:
                state = states.Completed(name=RESOLVED_STATE, message=f"Incident #{incident_id} is resolved.")
                client.set_flow_run_state(run.id, state, force=True)


def _read_unresolved_runs(client: SyncPrefectClient) -> list[FlowRun]:
    criteria = {
        "tags": {"all_": [TAG, INCIDENT_FLOW]},
        "state": {"type": {"not_any_": [StateType.COMPLETED]}},
    }
    return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(criteria))


def _is_current(run: FlowRun, desired: IncidentRun, now: datetime) -> bool:
    if not (run.state and run.state.is_failed() and run.created and run.created > now - MAX_RUN_AGE):
        return False
    return (run.name, run.state.message) == (desired.name, desired.message)


def _create_run(client: SyncPrefectClient, run: IncidentRun, now: datetime) -> None:
    # Only a scheduled state can set a run's start time.
    initial_state: State[Any] = states.Scheduled(name=INITIAL_STATE, scheduled_time=now - START_TIME_OFFSET)
    body = FlowRunCreate(
        flow_id=client.create_flow_from_name(INCIDENT_FLOW),
        name=run.name,
        parameters={"incident_id": run.incident_id},
        tags=[TAG, INCIDENT_FLOW],
        state=states.to_state_create(initial_state),
    )
    # `create_flow_run` needs a `Flow` object, and this flow has no code.
    response = client.request("POST", "/flow_runs/", json=body.model_dump(mode="json", exclude_unset=True))
    run_id = UUID(response.json()["id"])
    # The run's page opens on its log, and shows the state's message only under Details.
    text = f"{run.message}\n{run.details}".strip()
    log_record = {"name": INCIDENT_FLOW, "level": logging.ERROR, "message": text, "timestamp": now}
    client.create_logs([LogCreate.model_validate(log_record | {"flow_run_id": run_id})])
    client.set_flow_run_state(run_id, states.Failed(name=OPEN_STATE, message=run.message), force=True)

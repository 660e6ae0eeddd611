"""Applies the retention limits to Pulse's database and to Prefect's."""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.client.schemas.sorting import FlowRunSort

from ..hub import conversations
from ..models.common.times import DAY
from ..models.metrics.history import FIVE_MINUTE_RETENTION, FIVE_MINUTES, SAMPLE_RETENTION
from ..store import Db, actions, alerts, events, inbox, incidents, logs, nag
from ..store.brain import calls, diagnoses, diagnosis_requests
from ..store.briefing import windows
from ..store.database import vacuum
from ..store.metrics import history
from ..store.notifications import button_targets, outbox
from ..store.relevance import decisions, labels
from ..store.signals import queue
from .orchestration.client import build_start_time_filter
from .orchestration.environment import TAG
from .runtime.context import Runtime

MAX_EVENTS = 1_000_000
RUN_RETENTION = 30 * DAY
MAX_RUNS = 5000
SIGNAL_RETENTION = 30 * DAY
WINDOW_RETENTION = 30 * DAY
MAX_SIGNALS = 200_000
_PAGE_SIZE = 200
_VACUUM_BATCH_PAGES = 2000

_PURGE_FUNCTIONS: dict[str, Callable[[Db, datetime], int]] = {
    "events": lambda db, before: events.purge_events(db, before, MAX_EVENTS),
    "alerts": alerts.purge_processed,
    "incidents": incidents.purge_incidents,
    "action runs": actions.purge_runs,
    "hourly rollups": history.purge_rollups,
    "log patterns": logs.purge_history,
    "diagnosis requests": diagnosis_requests.purge_requests,
    "diagnoses": diagnoses.purge_diagnoses,
    "calls": calls.purge_calls,
    "notifications": outbox.purge_finished,
    "button targets": button_targets.purge_targets,
    "chat messages": inbox.purge_answered,
    "decisions": decisions.purge_decisions,
    "collector runs": windows.purge_runs,
    "finished commitments": nag.purge_done,
}


def purge_store(runtime: Runtime, now: datetime) -> dict[str, int]:
    """Delete expired rows, and return the counts by category. Short transactions let alerts interleave."""
    deleted: dict[str, int] = {}
    for category, purge in _PURGE_FUNCTIONS.items():
        # Reducing `keep` may expire a year of rows in one transaction.
        with runtime.store.write_transaction(no_timeout=True) as db:
            deleted[category] = purge(db, now - runtime.config.keep)
    with runtime.store.write_transaction() as db:
        before, modules = now - min(SIGNAL_RETENTION, runtime.config.keep), runtime.resolved.modules
        deleted["signals"] = queue.purge_signals(db, before, MAX_SIGNALS, modules)
        deleted["windows"] = windows.purge_windows(db, now - min(WINDOW_RETENTION, runtime.config.keep))
        deleted["weights of removed modules"] = labels.purge_weights(db, modules)
    with runtime.store.write_transaction(no_timeout=True) as db:
        deleted["samples"] = history.purge_samples(db, now - SAMPLE_RETENTION)
        before = now - min(FIVE_MINUTE_RETENTION, runtime.config.keep)
        deleted["five-minute rollups"] = history.purge_rollups(db, before, FIVE_MINUTES)
    deleted["conversations"] = conversations.purge_conversations(runtime.store, now - runtime.config.keep)
    while True:
        with runtime.store.write_transaction() as db:
            if vacuum.run_incremental_vacuum(db, _VACUUM_BATCH_PAGES) < _VACUUM_BATCH_PAGES:
                return deleted


def purge_runs(client: SyncPrefectClient, before: datetime, max_count: int = MAX_RUNS) -> int:
    """Delete Pulse's expired runs, with their task runs, logs and artifacts. Return their count."""
    finished = filters.FlowRunFilter(
        tags=filters.FlowRunFilterTags(all_=[TAG]),
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=list(TERMINAL_STATES))),
    )
    expired = finished.model_copy(update={"expected_start_time": build_start_time_filter(before)})
    deleted = 0
    for run_filter, offset in ((expired, 0), (finished, max_count)):
        while runs := client.read_flow_runs(
            flow_run_filter=run_filter,
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            offset=offset,
            limit=_PAGE_SIZE,
        ):
            _delete_runs(client, [run.id for run in runs])
            deleted += len(runs)
    return deleted


def _delete_runs(client: SyncPrefectClient, run_ids: list[UUID]) -> None:
    # Prefect deletes a run's logs and task runs with it, but leaves its artifacts.
    artifact_filter = filters.ArtifactFilter(flow_run_id=filters.ArtifactFilterFlowRunId(any_=run_ids))
    while artifacts := client.read_artifacts(artifact_filter=artifact_filter, limit=_PAGE_SIZE):
        for artifact in artifacts:
            client.delete_artifact(artifact.id)
    for run_id in run_ids:
        client.delete_flow_run(run_id)

"""Publishes incidents to Prefect, independently of their notifications."""

from math import inf
from time import monotonic

from prefect.client.orchestration import SyncPrefectClient

from ..models.common.times import get_utc_now
from ..store import incidents
from ..tasks.orchestration.incident_events import emit_incident_events
from ..tasks.orchestration.incident_runs import IncidentRun, build_incident_runs, reconcile_incident_runs
from ..tasks.runtime.context import Runtime

POLL_INTERVAL_S = 5
VERIFY_INTERVAL_S = 60
"""How often unchanged runs are read from Prefect, where they may have been deleted or edited."""


class IncidentPublisher:
    """Only one process may publish at a time: `pulse up`, or the leader of a work pool."""

    def __init__(self, runtime: Runtime, client: SyncPrefectClient) -> None:
        self._runtime, self._client = runtime, client
        self._published_runs: list[IncidentRun] | None = None
        self._next_verify_at = -inf

    def run_iteration(self) -> float:
        """Update the runs and emit the pending events. After an API error, the next call repeats the work."""
        store, now = self._runtime.store, get_utc_now()
        get_url = self._runtime.config.web.get_incident_url
        with store.read_transaction() as db:
            open_incidents = incidents.list_open(db)
        has_backlog = emit_incident_events(self._client, store, get_url, now)
        desired_runs = build_incident_runs(open_incidents, get_url)
        if desired_runs != self._published_runs or monotonic() >= self._next_verify_at:
            self._published_runs = None
            open_ids = {incident.id for incident in open_incidents}
            reconcile_incident_runs(self._client, desired_runs, open_ids, now)
            self._published_runs, self._next_verify_at = desired_runs, monotonic() + VERIFY_INTERVAL_S
        return 1 if has_backlog else POLL_INTERVAL_S

"""Dispatches queued diagnosis requests to the `respond` flow."""

import logging
import threading
import time

from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...models.common.times import get_utc_now
from ...models.deployment_names import RESPOND
from ...store import alerts
from ...store.brain import diagnosis_requests
from ...tasks.brain.diagnosis import finish_without_call
from ...tasks.pool import filter_local_requests
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
from .fallback import FlowLauncher, run_with_fallback

log = logging.getLogger(__name__)

MAX_CONCURRENCY = 4
SLOW_THRESHOLD_S = 5
"""A slower request frees its concurrency slot, so that a hanging LLM call blocks no other request."""
MAX_THREADS = 32
POLL_INTERVAL_S = 5


class DiagnosisService:
    def __init__(self, runtime: Runtime, launcher: FlowLauncher) -> None:
        self._runtime, self._launcher = runtime, launcher
        self._start_times: dict[int, float] = {}
        topics = [diagnosis_requests.TOPIC]
        self._worker = PeriodicWorker("diagnoses", self._dispatch_requests, runtime.store, topics)

    def start(self) -> None:
        with self._runtime.store.write_transaction() as db:
            diagnosis_requests.release_dead_leases(db)
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def _dispatch_requests(self) -> float:
        with self._runtime.store.read_transaction() as db:
            unclaimed = diagnosis_requests.list_unclaimed_ids(db, get_utc_now())
            pending = [wake_id for wake_id in unclaimed if wake_id not in self._start_times]
            pending = filter_local_requests(self._runtime, db, pending)
        ages = [time.monotonic() - started_at for started_at in list(self._start_times.values())]
        active_count = sum(age < SLOW_THRESHOLD_S for age in ages)
        free_slots = min(MAX_CONCURRENCY - active_count, MAX_THREADS - len(ages))
        for wake_id in pending[: max(free_slots, 0)]:
            self._start_times[wake_id] = time.monotonic()
            threading.Thread(target=self._run_request, args=[wake_id], name="pulse-llm", daemon=True).start()
        return 0.2 if len(pending) > free_slots else POLL_INTERVAL_S

    def _run_request(self, wake_id: int) -> None:
        try:
            process_request(self._runtime, wake_id, self._launcher)
        except Exception as error:
            log.error("Diagnosis request %d failed: %s", wake_id, mask_secrets(format_exception(error)))
            time.sleep(SLOW_THRESHOLD_S)  # the request is still queued; avoid a tight retry loop
        finally:
            del self._start_times[wake_id]


def format_run_name(runtime: Runtime, wake_id: int) -> str:
    """Return the name of the request's flow run, such as `database and 2 more`."""
    with runtime.store.read_transaction() as db:
        request = diagnosis_requests.get_request(db, wake_id)
        batch = alerts.get_alerts(db, request.alert_ids if request else ())
    checks = list(dict.fromkeys(alert.check for alert in batch))
    suffix = f" and {len(checks) - 1} more" if len(checks) > 1 else ""
    return mask_secrets(checks[0]) + suffix if checks else f"request {wake_id}"


def process_request(runtime: Runtime, wake_id: int, launcher: FlowLauncher | None) -> None:
    """Finish a diagnosis request. Only one that needs an LLM call gets a flow run."""
    if not finish_without_call(runtime, wake_id):
        run_with_fallback(runtime, launcher, RESPOND, {"wake_id": wake_id}, format_run_name(runtime, wake_id))

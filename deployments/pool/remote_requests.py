"""Requests from flows on other workers to a host: probe its checks now, or run a collector."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from uuid import uuid4

from ...models.briefing.windows import RemoteCollectionRequest
from ...store.checks.probe_requests import PROBE_REQUESTS
from ...store.database import named_leases
from ...tasks.briefing import remote_collection
from ...tasks.pipeline import run_pipeline_once
from ...tasks.runtime.context import Runtime
from ...utils.threads import run_in_thread
lazy from ...tasks.briefing.collector_run import BriefingContext, CollectorRun

POLL_INTERVAL_S = 2.0
PROBE_TIMEOUT_S = 180


def probe_all_hosts(runtime: Runtime) -> list[str]:
    """Wait until each host has probed all its checks. Return the hosts that did not respond."""
    hosts, deadline = runtime.config.effective_hosts, time.monotonic() + PROBE_TIMEOUT_S
    with runtime.store.write_transaction() as db:
        for host in hosts:
            PROBE_REQUESTS.put(db, host, uuid4().hex)
    while True:
        with runtime.store.read_transaction() as db:
            pending = [host for host in hosts if PROBE_REQUESTS.get(db, host)]
            leases = map(named_leases.get_host_lease_name, pending)
            is_any_alive = any(named_leases.is_held(db, lease) for lease in leases)
        if not is_any_alive or time.monotonic() > deadline:
            return pending
        time.sleep(0.5)


class RemoteRequestHandler:
    def __init__(self, runtime: Runtime, host: str, stop: threading.Event) -> None:
        self._runtime, self._host, self._stop = runtime, host, stop
        self._in_progress: dict[str, Future[None]] = {}

    def run_iteration(self) -> float:
        for key in [key for key, future in self._in_progress.items() if future.done()]:
            self._in_progress.pop(key).result()  # an exception is logged, and the request is retried
        with self._runtime.store.read_transaction() as db:
            handlers: dict[str, Callable[[], None]] = {
                f"collect {name}": partial(self._run_collector, name, request)
                for name, request in remote_collection.list_pending(db, self._host).items()
            }
            if token := PROBE_REQUESTS.get(db, self._host):
                handlers["probe"] = partial(self._run_probes, token)
        for key in handlers.keys() - self._in_progress.keys():
            self._in_progress[key] = run_in_thread(handlers[key])
        return POLL_INTERVAL_S

    def _run_probes(self, token: str) -> None:
        run_pipeline_once(self._runtime)
        with self._runtime.store.write_transaction() as db:
            if PROBE_REQUESTS.get(db, self._host) == token:
                PROBE_REQUESTS.delete(db, self._host)

    def _run_collector(self, name: str, request: RemoteCollectionRequest) -> None:
        runtime = self._runtime
        context = BriefingContext(
            runtime, runtime.resolved, request.day, request.force, request.scheduled, self._stop
        )
        collector_run = CollectorRun(context, name)
        collector_run.run_preflight()
        result = collector_run.submit_task().get_result()
        if not self._stop.is_set():
            with runtime.store.write_transaction() as db:
                remote_collection.save_result(db, self._host, name, request, result)

"""Runs a collector on another host. The request and the window are exchanged through the database."""

import threading
from time import monotonic

from ...models.briefing.windows import RemoteCollectionRequest
from ...models.common.run_result import RunResult
from ...store import Db, Store
from ...store.briefing.state import REMOTE_REQUESTS
from ...store.database import named_leases

POLL_INTERVAL_S = 0.5
RESPONSE_TIMEOUT_S = 1800
"""For a host that is alive but processes no requests. A collector's own timeout normally expires first."""


def send_request(
    store: Store, host: str, collector: str, request: RemoteCollectionRequest, stop: threading.Event
) -> RunResult | None:
    """Wait for `host` to run `collector`. Return None if the host is down, on timeout, or on `stop`."""
    requests, deadline = REMOTE_REQUESTS.get_group(host), monotonic() + RESPONSE_TIMEOUT_S
    with store.write_transaction() as db:
        requests.put(db, collector, request)
    while True:
        with store.read_transaction() as db:
            # If a later briefing has replaced the request, its result serves both.
            result = (requests.get(db, collector) or request).result
            is_host_alive = named_leases.is_held(db, named_leases.get_host_lease_name(host))
        if result:
            return RunResult(*result)
        if not is_host_alive or monotonic() > deadline or stop.wait(POLL_INTERVAL_S):
            with store.write_transaction() as db:
                requests.delete(db, collector)
            return None


def list_pending(db: Db, host: str) -> dict[str, RemoteCollectionRequest]:
    """Return the requests for `host` that have no result, keyed by collector name."""
    return {name: row for name, row in REMOTE_REQUESTS.get_group(host).get_all(db).items() if not row.result}


def save_result(db: Db, host: str, name: str, request: RemoteCollectionRequest, result: RunResult) -> None:
    if (pending := list_pending(db, host).get(name)) and pending.id == request.id:
        completed = request.model_copy(update={"result": (result.state_name, result.message)})
        REMOTE_REQUESTS.get_group(host).put(db, name, completed)

"""Timings of Prefect's REST API, the webhook port and the hub's REST API."""

import json
import time
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from http.client import HTTPConnection
from itertools import count

from benchmark_harness import PulseProcess, wait_until
from history_generator import PEER, SIGNAL
from interface_harness import REQUEST_COUNT, TOKEN

from prefect_pulse import HubClient
from prefect_pulse.models.hub.envelope import Envelope
from prefect_pulse.store import Store
from prefect_pulse.tasks.orchestration.event_tail import EventTail
from prefect_pulse.web.logins import INTAKE_TOKEN_FILE

PARAMETERS = {
    "respond": {"check": "c1"},
    "intake": {"body": {"name": "nightly", "status": "resolved"}},
    "briefing": {"force": True},
    "scoring": {"signals": [SIGNAL.model_dump(mode="json")]},
}


def measure_startup(instance, stopwatch):
    """Time `pulse up` with an existing Prefect database. The very first start also has to create it."""
    instance.install_prefect_database()
    with (
        closing(PulseProcess(instance.home)) as pulse,
        closing(Store.open_and_migrate(instance.home)) as store,
    ):
        event_tail, start_time = EventTail(store, ["prefect.up"]), time.perf_counter()
        pulse.start(wait=False)
        stopwatch.record_row("`pulse up`, until the checks run", [time.perf_counter() - start_time])
        wait_until(event_tail.read_new_events, 180, "Prefect")  # the terminal reports it up to 2 s later
        stopwatch.record_row("`pulse up`, until Prefect is ready", [time.perf_counter() - start_time])
        stopwatch.measure_call("`pulse run nag`, under `pulse up`", partial(instance.run_pulse, "run nag"))
        _measure_webhooks(instance, stopwatch)
        pulse.stop()


def measure_deployments(instance, stopwatch):
    """Time a run of each deployment. The delay before a run starts is excluded and has its own row."""
    instance.install_prefect_database()
    with PulseProcess(instance.home) as pulse:
        deployments = pulse.call_api("POST", "/deployments/filter", {"sort": "NAME_ASC"})
        ids = {item["name"]: item["id"] for item in deployments if stopwatch.is_selected(f"`{item['name']}`")}
        start_delays = []

        def trigger_run(name):
            body = {"parameters": PARAMETERS.get(name, {})}
            return pulse.call_api("POST", f"/deployments/{ids[name]}/create_flow_run", body)["id"]

        for run_id in [trigger_run(name) for name in ids]:  # warm up: a first run includes imports
            _wait_for_run(pulse, run_id)
        for name in ids:
            durations, deadline = [], time.monotonic() + stopwatch.time_budget_s
            while len(durations) < stopwatch.runs and time.monotonic() < deadline:
                run = _wait_for_run(pulse, trigger_run(name))
                created_at, start_time, end_time = (
                    datetime.fromisoformat(run[key]) for key in ("created", "start_time", "end_time")
                )
                start_delays.append((start_time - created_at).total_seconds())
                durations.append((end_time - start_time).total_seconds())
            stopwatch.record_row(f"`{name}`", durations)
        if start_delays:
            stopwatch.record_row("From the trigger to the run's start, at worst", [max(start_delays)])
        pulse.stop()


def measure_hub(instance, stopwatch):
    indexes = count()

    def measure_route(method, path, body=None, label=None):
        request = partial(_request_json, instance.api_port, method, path, body)
        return stopwatch.measure_call(f"`{method} {label or path}`", request, runs=REQUEST_COUNT)

    def post_hook():
        envelope = Envelope.from_send_request(
            PEER, {"to": "*", "type": "notification", "id": f"hook{next(indexes)}"}
        )
        return _request_json(instance.hub_port, "POST", f"/hooks/{PEER}", {"body": envelope.text})

    def replay_events():
        with open_response(instance.api_port, "GET", "/events", headers={"Last-Event-ID": "0"}) as stream:
            next(line for line in stream if line.startswith(b"data:"))

    with instance.run_hubs():
        wait_until(lambda: HubClient.locate(instance.home).peers()[PEER].connected)
        measure_route("GET", "/status")
        measure_route("GET", "/peers")
        sent = measure_route(
            "POST", "/send", {"to": PEER, "type": "notification", "payload": {"body": "Hello"}}
        )
        measure_route("GET", f"/messages/{sent['messageId']}", label="/messages/ID")
        stopwatch.measure_call("`POST /hooks/SENDER`", post_hook, runs=REQUEST_COUNT)
        stopwatch.measure_call("`GET /events` from 0, until a message", replay_events, runs=REQUEST_COUNT)
        measure_route("POST", "/conversations", {"participants": [PEER]})
        measure_route("GET", "/conversations")
        measure_route("GET", "/conversations?rounds=false")
        path = f"/conversations/{sent['conversationId']}"
        measure_route("GET", path, label="/conversations/ID")
        for action in ("park", "resume", "complete"):
            measure_route("POST", f"{path}/{action}", {}, label=f"/conversations/ID/{action}")


def _measure_webhooks(instance, stopwatch):
    token = (instance.home.path / INTAKE_TOKEN_FILE).read_text().strip()

    def post_alert(status, indexes):
        body = {"name": f"job{next(indexes)}", "status": status}
        _request_json(instance.webhook_port, "POST", "/alerts", body, token)

    for status in ("firing", "resolved"):
        stopwatch.measure_call(
            f"`POST /alerts` on `intake.port`, {status}",
            partial(post_alert, status, count()),
            runs=REQUEST_COUNT,
        )


def _wait_for_run(pulse, run_id):
    deadline = time.monotonic() + 600
    while not (run := pulse.call_api("GET", f"/flow_runs/{run_id}"))["end_time"]:
        if time.monotonic() > deadline:
            raise SystemExit(f"flow run timed out after 600 s: {run}")
        time.sleep(0.2)
    if run["state_type"] != "COMPLETED":
        raise SystemExit(f"flow run did not complete: {run['state']}")
    return run


def _request_json(port, method, path, body=None, token=TOKEN):
    with open_response(port, method, path, body, token) as response:
        return json.load(response)


@contextmanager
def open_response(port, method, path, body=None, token=TOKEN, headers=None):
    """Yield the response. `body` is sent as JSON, unless it is bytes.

    This uses http.client, because httpx's overhead would exceed the measured time.
    """
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, path, content, {"Authorization": f"Bearer {token}"} | (headers or {}))
        with connection.getresponse() as response:
            if response.status >= 400:
                raise SystemExit(f"{method} {path} returned HTTP {response.status}: {response.read()}")
            yield response

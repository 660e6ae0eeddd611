"""Incidents as flow runs and events, on a real Prefect server."""

import json
from collections import Counter
from datetime import timedelta
from uuid import uuid4

import httpx
import pytest
from prefect.automations import AutomationCore, EventTrigger, RunDeployment
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events import Event

from prefect_pulse.deployments import incident_publisher, registration
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.deployments.incident_publisher import IncidentPublisher
from prefect_pulse.deployments.pool.failover_runs import list_flow_runs
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import Incident
from prefect_pulse.models.intake.payloads import parse_payload
from prefect_pulse.store import incidents
from prefect_pulse.tasks.orchestration import incident_runs
from support.polling import find_free_port, wait_until


@pytest.fixture
def runtime(configure, client):
    runtime = configure("[checks]")
    IncidentPublisher(runtime, client).run_iteration()
    yield runtime
    for run in list_incident_runs(client):
        client.delete_flow_run(run.id)


@pytest.fixture
def check():
    """Return a unique check name, because the server keeps the events of other tests."""
    return f"shop-{uuid4().hex[:8]}"


def open_incidents(runtime, check, severities=("error",)):
    now = get_utc_now()
    fields = {
        "check": check,
        "message": "password=hunter22",
        "cause": "",
        "opened_at": now,
        "notified_at": now,
    }
    with runtime.store.write_transaction() as db:
        return [incidents.save_incident(db, Incident(severity=severity, **fields)) for severity in severities]


def set_closed_at(runtime, selected, closed_at):
    with runtime.store.write_transaction() as db:
        for incident in selected:
            incidents.save_incident(db, incident.model_copy(update={"closed_at": closed_at}))


def publish_after_restart(runtime, client):
    publisher = IncidentPublisher(runtime, client)
    while publisher.run_iteration() < incident_publisher.POLL_INTERVAL_S:
        pass


def list_incident_runs(client, *state_types):
    criteria = {"state": {"type": {"any_": state_types}}} if state_types else {}
    run_filter = FlowRunFilter.model_validate({"tags": {"all_": ["pulse-incident"]}} | criteria)
    return client.read_flow_runs(flow_run_filter=run_filter)


def list_bodies(client, deployment_id):
    bodies = [run.parameters["body"] for run in list_flow_runs(client, [deployment_id]) if run.parameters]
    return [body for body in bodies if json.loads(body)["event"] != "test.ready"]


def read_events(client, **event_filter):
    body = {"filter": event_filter | {"order": "ASC"}}
    return client.request("POST", "/events/filter", json=body).json()


def wait_for_events(client, check, event_count):
    def get_events():
        page = read_events(client, resource={"labels": {"pulse.check": check}})
        return page["total"] == event_count and page["events"]

    return wait_until(get_events, 60)


def test_run_is_failed_only_while_incident_is_open(client, runtime, check):
    selected = open_incidents(runtime, check)
    for _ in range(2):
        publish_after_restart(runtime, client)
    [run] = list_incident_runs(client)
    assert (run.name, run.state_type, run.state_name) == (f"#1 {check}", "FAILED", "Incident")
    assert run.state.message.endswith("/incidents/1")
    assert run.expected_start_time < get_utc_now().replace(second=0, microsecond=0)

    set_closed_at(runtime, selected, get_utc_now())
    publish_after_restart(runtime, client)
    assert [(run.state_type, run.state_name) for run in list_incident_runs(client)] == [
        ("COMPLETED", "Resolved")
    ]

    set_closed_at(runtime, selected, None)
    publish_after_restart(runtime, client)
    assert len(list_incident_runs(client, "FAILED")) == 1
    events = wait_for_events(client, check, 3)
    assert [event["event"].rpartition(".")[2] for event in events] == ["opened", "resolved", "opened"]
    assert events[0]["payload"]["message"] == "password=***"


def test_old_or_deleted_run_is_replaced(client, runtime, check, monkeypatch):
    open_incidents(runtime, check)
    publish_after_restart(runtime, client)
    client.delete_flow_run(list_incident_runs(client)[0].id)
    publish_after_restart(runtime, client)
    [old_run] = list_incident_runs(client)
    monkeypatch.setattr(incident_runs, "MAX_RUN_AGE", timedelta())
    publish_after_restart(runtime, client)
    [new_run] = list_incident_runs(client)
    assert new_run.id != old_run.id and new_run.state_type == "FAILED"


def test_incident_during_outage_is_emitted_afterwards(client, runtime, check):
    set_closed_at(runtime, open_incidents(runtime, check), get_utc_now())
    with pytest.raises(httpx.ConnectError):
        publish_after_restart(runtime, SyncPrefectClient(f"http://127.0.0.1:{find_free_port()}/api"))
    publish_after_restart(runtime, client)
    events = wait_for_events(client, check, 2)
    assert [event["event"] for event in events] == ["pulse.incident.opened", "pulse.incident.resolved"]
    assert not list_incident_runs(client)


def test_automation_reacts_and_intake_does_not_loop(client, runtime, check):
    desired = {"intake": build_deployments(runtime.resolved)["intake"]}
    intake_id = registration.reconcile_deployments(client, runtime, desired)["intake"].id
    run_events = {f"prefect.flow-run.{state}" for state in ("Failed", "Crashed", "TimedOut", "Completed")}
    automation = AutomationCore(
        name="react",
        trigger=EventTrigger(
            expect={"pulse.incident.*", "test.ready", *run_events}, for_each={"prefect.resource.id"}
        ),
        actions=[
            RunDeployment(deployment_id=intake_id, parameters={"body": "{{ event.model_dump_json() }}"})
        ],
    )
    automation_id = client.create_automation(automation)

    def is_automation_loaded():
        event = Event(event="test.ready", resource={"prefect.resource.id": "test"})
        client.request("POST", "/events", json=[event.model_dump(mode="json")])
        return any(run.parameters for run in list_flow_runs(client, [intake_id]))

    wait_until(is_automation_loaded)
    selected = open_incidents(runtime, check)
    publish_after_restart(runtime, client)
    wait_until(lambda: list_bodies(client, intake_id))
    set_closed_at(runtime, selected, get_utc_now())
    publish_after_restart(runtime, client)
    wait_until(lambda: len(list_bodies(client, intake_id)) >= 2)
    client.delete_automation(automation_id)

    bodies = list_bodies(client, intake_id)
    assert Counter(json.loads(body)["event"] for body in bodies) == {
        "pulse.incident.opened": 1,
        "pulse.incident.resolved": 1,
    }
    # An automation on every flow run event would also submit these.
    resource = {"id": [f"prefect.flow-run.{list_incident_runs(client)[0].id}"]}
    bodies += wait_until(lambda: read_events(client, resource=resource)["events"])
    assert [alert for body in bodies for alert in parse_payload(body).alerts] == []


def test_500_incidents_have_bounded_runs_and_all_events(client, runtime, check):
    selected = open_incidents(runtime, check, ["error"] * 499 + ["critical"])
    publish_after_restart(runtime, client)
    messages = {run.name: run.state.message for run in list_incident_runs(client)}
    assert len(messages) == incident_runs.MAX_INCIDENT_RUNS + 1 and f"#500 {check}" in messages
    assert messages["other incidents"].startswith("480 more open incidents")

    set_closed_at(runtime, selected, get_utc_now())
    publish_after_restart(runtime, client)
    assert [run.state_name for run in list_incident_runs(client)] == [
        "Resolved"
    ] * incident_runs.MAX_INCIDENT_RUNS
    assert wait_for_events(client, check, 1000)

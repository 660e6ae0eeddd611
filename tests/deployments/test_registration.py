"""Deployments, their toggles and the references to them, on a real Prefect server."""

import httpx
import pytest
from prefect.automations import AutomationCore, EventTrigger, RunDeployment
from prefect.client.orchestration import SyncPrefectClient
from prefect.events import Event
from prefect.settings import get_current_settings

from prefect_pulse.deployments import registration
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.deployments.pause_state import set_deployment_paused, sync_pause_states
from prefect_pulse.deployments.pool.failover_runs import list_flow_runs
from prefect_pulse.deployments.references import ReferenceRepairer
from prefect_pulse.deployments.runner.thread_runner import ThreadRunner
from prefect_pulse.flows import RunContext
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store import pause_state
from prefect_pulse.tasks.orchestration.artifacts import PLACEHOLDER_TEXT, Dashboard, build_table_panel
from prefect_pulse.tasks.orchestration.environment import Endpoint
from support.polling import wait_until


@pytest.fixture
def runtime(configure):
    return configure("[checks]\n[heartbeat]")


def register(client, runtime, name):
    desired = {name: build_deployments(runtime.resolved)[name]}
    return registration.reconcile_deployments(client, runtime, desired)


def sync_heartbeat(client, runtime):
    """Return whether the heartbeat is paused, after asserting that every toggle agrees with that."""
    sync_pause_states(client, runtime.store, register(client, runtime, "heartbeat"))
    deployment = registration.read_deployments(client)["heartbeat"]
    with runtime.store.read_transaction() as db:
        paused = pause_state.is_paused(db, "heartbeat")
    assert {deployment.paused, *(not schedule.active for schedule in deployment.schedules)} == {paused}
    return paused


def read_latest_artifact(client, key):
    [latest] = client.request(
        "POST", "/artifacts/latest/filter", json={"artifacts": {"key": {"any_": [key]}}}
    ).json()
    return latest


def test_any_toggle_pauses_and_any_toggle_resumes(client, runtime):
    deployment = register(client, runtime, "heartbeat")["heartbeat"]
    setters = [
        lambda paused: client.update_deployment_schedule(
            deployment.id, deployment.schedules[0].id, active=not paused
        ),
        lambda paused: (client.pause_deployment if paused else client.resume_deployment)(deployment.id),
        lambda paused: set_deployment_paused(runtime, "heartbeat", paused=paused, by="a test"),
    ]
    for pause in setters:
        for resume in setters:
            pause(True)
            assert sync_heartbeat(client, runtime) and sync_heartbeat(client, runtime)
            resume(False)
            assert not sync_heartbeat(client, runtime)


def test_pause_stored_with_active_schedule_is_kept(client, runtime, now):
    client.pause_deployment(register(client, runtime, "heartbeat")["heartbeat"].id)
    with runtime.store.write_transaction() as db:
        pause_state.apply_remote_state(db, "heartbeat", True, now)
    assert sync_heartbeat(client, runtime)


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("is_leader", [False, True])
def test_deleted_schedule_is_restored_and_pause_is_kept(client, runtime, paused, is_leader):
    set_deployment_paused(runtime, "heartbeat", paused=paused, by="a test")
    sync_heartbeat(client, runtime)
    deployment = registration.read_deployments(client)["heartbeat"]
    client.delete_deployment_schedule(deployment.id, deployment.schedules[0].id)
    if is_leader:
        desired = build_deployments(runtime.resolved)
        registration.restore_schedules(client, desired, registration.read_deployments(client))
    else:
        register(client, runtime, "heartbeat")
    restored = client.read_deployment(deployment.id).schedules
    assert [item.schedule for item in restored] == [item.schedule for item in deployment.schedules]
    assert sync_heartbeat(client, runtime) == paused


def test_deleted_monitor_run_is_stopped(client, runtime):
    api, registered = get_current_settings().api, register(client, runtime, "pulse")
    runner = ThreadRunner(runtime, Endpoint(api.url, api.auth_string.get_secret_value()), client)
    spec, context = build_deployments(runtime.resolved)["pulse"], RunContext(is_monitor_run=True)
    run_id, job = runner.launch_run(spec, registered["pulse"].id, {}, context)
    wait_until(lambda: client.read_flow_run(run_id).state.is_running())
    runner.poll_runs(registered)
    assert not context.stop.is_set()
    client.delete_flow_run(run_id)
    runner.poll_runs(registered)
    assert job.done.wait(30) and not runner.monitor_jobs


def test_long_run_replaces_artifact_of_later_run(client, runtime):
    deployment_id = register(client, runtime, "pulse")["pulse"].id
    monitor, manual = (
        Dashboard(client, client.create_flow_run_from_deployment(deployment_id).id) for _ in range(2)
    )
    for dashboard, text in [
        (monitor, "ok"),
        (manual, "ok"),
        (monitor, "down"),
        (manual, "ok"),
        (monitor, "down"),
    ]:
        dashboard.publish_panels([build_table_panel("shared-key", text, [])])
        assert read_latest_artifact(client, "shared-key")["description"] == text
    client.delete_artifact(read_latest_artifact(client, "shared-key")["latest_id"])
    monitor.publish_panels([build_table_panel("shared-key", "down", [])])
    assert read_latest_artifact(client, "shared-key")["description"] == "down"


def test_linked_artifact_gets_one_placeholder(client, runtime):
    registered, artifact_ids = register(client, runtime, "cleanup"), set()
    for _ in range(2):
        ReferenceRepairer(client, runtime.store).repair_if_due(registered)
        artifact_ids.add(read_latest_artifact(client, "pulse-caches")["latest_id"])
    assert len(artifact_ids) == 1
    assert read_latest_artifact(client, "pulse-caches")["data"] == PLACEHOLDER_TEXT


def test_automation_runs_deployment_that_was_registered_again(client, runtime):
    repairer, registered = ReferenceRepairer(client, runtime.store), register(client, runtime, "intake")
    repairer.repair_if_due(registered)
    action = RunDeployment(deployment_id=registered["intake"].id, parameters={"body": "{{ event.event }}"})
    automation = AutomationCore(name="relink", trigger=EventTrigger(expect={"job.lost"}), actions=[action])
    automation_id = client.create_automation(automation)
    client.delete_deployment(registered["intake"].id)

    registered = register(client, runtime, "intake")
    repairer.repair_if_due(registered)

    def find_triggered_runs():
        event = Event(event="job.lost", resource={"prefect.resource.id": "job"})
        client.request("POST", "/events", json=[event.model_dump(mode="json")])
        return [run for run in list_flow_runs(client, [registered["intake"].id]) if run.parameters]

    assert wait_until(find_triggered_runs)[0].parameters == {"body": "job.lost"}
    client.delete_automation(automation_id)


def test_deployment_quota_error_names_the_limit(runtime):
    detail = "You have reached the maximum number of deployments for your workspace. Current limit: 5"
    responses = {
        "/api/csrf-token": (422, {"detail": "CSRF protection is disabled."}),
        "/api/deployments/filter": (200, []),
        "/api/flows/": (201, {"id": "00000000-0000-0000-0000-000000000001"}),
        "/api/deployments/": (403, {"detail": detail}),
    }

    def handle_request(request):
        status, body = responses[request.url.path]
        return httpx.Response(status, json=body)

    httpx_settings = {"transport": httpx.MockTransport(handle_request)}
    client = SyncPrefectClient("http://127.0.0.1:1/api", httpx_settings=httpx_settings)
    deployment_count = len(build_deployments(runtime.resolved))
    with pytest.raises(PulseError, match=f"needs {deployment_count} deployments.*Current limit: 5"):
        registration.reconcile_deployments(client, runtime)

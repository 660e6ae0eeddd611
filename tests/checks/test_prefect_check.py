"""The `prefect` check against a real Prefect server, with the real incident recorder."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import httpx
import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

from fakes.server import FakeServer, Response
from prefect_pulse.models.checks.flow_runs import FlowRun
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.store import incidents
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.checks import prefect_api as api_module
from prefect_pulse.tasks.orchestration.environment import TAG, Endpoint
from support.check_helpers import build_check, probe_fixture, reserve_closed_port  # noqa: F401


@pytest.fixture
def now():
    return datetime.now(UTC)


class Workspace:
    """Creates runs of a flow of its own, since other tests share the server."""

    def __init__(self, client):
        self.client, self.flow = client, f"etl-{uuid4().hex[:6]}"
        self.flow_id = self.post("flows/", name=self.flow)["id"]
        self.deployments = {
            name: self.post("deployments/", name=name, flow_id=self.flow_id)["id"] for name in "ab"
        }

    def post(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()

    def add_run(self, *states, deployment="a", due_in=timedelta(), tags=()):
        details = {"scheduled_time": (datetime.now(UTC) + due_in).isoformat()}
        run_id = self.post(
            "flow_runs/",
            flow_id=self.flow_id,
            deployment_id=self.deployments.get(deployment),
            tags=list(tags),
            state={"type": "SCHEDULED", "state_details": details},
        )["id"]
        self.set_states(run_id, *states)
        return run_id

    def set_states(self, run_id, *states):
        for state in states:
            self.post(
                f"flow_runs/{run_id}/set_state", state={"type": state, "message": "No input"}, force=True
            )

    def build_check(self, **keys):
        defaults = {
            "url": PREFECT_API_URL.value(),
            "auth_string": PREFECT_API_AUTH_STRING.value(),
            "flows": self.flow,
        }
        return build_check("prefect", **defaults | keys)


@pytest.fixture
def workspace(prefect_api):
    auth = tuple(PREFECT_API_AUTH_STRING.value().split(":"))
    with httpx.Client(base_url=PREFECT_API_URL.value(), auth=auth, timeout=30, verify=False) as client:
        workspace = Workspace(client)
        yield workspace
        client.delete(f"flows/{workspace.flow_id}")


@pytest.fixture
def monitor(simulate, workspace):
    """A simulation whose `run_probes` probes without `saved_state`, as after a restart."""
    simulation = simulate('[checks.it]\ntype = "prefect"\nurl = "http://127.0.0.1:1/api"')

    def run_probes(count=1, **keys):
        for _ in range(count):
            probe = ProbeContext("it", simulation.now, simulation.runtime.home, simulation.runtime.store)
            simulation.probe_once(it=(reading := workspace.build_check(**keys).run_probe(probe)))
        return reading

    simulation.run_probes = run_probes
    assert run_probes().status == "ok"
    return simulation


def list_incidents(monitor):
    with monitor.runtime.store.read_transaction() as db:
        return list(incidents.get_latest_by_check(db, ["it"]).values())


def list_recorded_runs(monitor):
    return sorted(event.data["run_id"] for event in monitor.find_events("check.run_failed"))


def test_failure_is_notified_once_with_link_and_log(workspace, monitor, probe):
    run_id = workspace.add_run("RUNNING", "FAILED")
    record = {"name": "a", "level": 40, "timestamp": probe.now.isoformat(), "flow_run_id": run_id}
    workspace.client.post("logs/", json=[record | {"message": "KeyError: 'total' password=walrus-pie"}])
    reading = monitor.run_probes(3)
    assert reading.headline.endswith(f"of {workspace.flow}/a failed: No input")
    assert f"/runs/flow-run/{run_id}\nKeyError: 'total' password=***" in reading.message
    assert "KeyError" in workspace.build_check().inspect_target(probe, reading.parts[0])

    monitor.restart_recorder()
    workspace.add_run("RUNNING", "COMPLETED", deployment="b")
    assert monitor.run_probes(3).status == "error"
    monitor.advance_clock(minutes=2)
    assert len(monitor.alert_notifications) == 1 and list_recorded_runs(monitor) == [run_id]
    workspace.add_run("RUNNING", "COMPLETED")
    assert monitor.run_probes(3).status == "ok"
    assert [incident.is_open for incident in list_incidents(monitor)] == [False]


def test_failure_that_recovers_between_probes_survives_a_restart(workspace, monitor):
    run_id = workspace.add_run("RUNNING", "FAILED")
    workspace.add_run("RUNNING", "COMPLETED")
    monitor.advance_clock(days=3)
    assert monitor.run_probes(2).status == "error"
    monitor.restart_recorder()
    assert monitor.run_probes(3).status == "error" and len(list_incidents(monitor)) == 1
    assert monitor.run_probes().status == "ok" and list_recorded_runs(monitor) == [run_id]


def test_every_page_is_read_including_crashes_before_start(workspace, monitor, monkeypatch):
    monkeypatch.setattr(api_module, "PAGE_SIZE", 2)
    run_ids = [workspace.add_run("RUNNING", "FAILED", deployment=None) for _ in range(3)]
    run_ids += [workspace.add_run("PENDING", "CRASHED", due_in=timedelta(days=-2)) for _ in range(3)]
    reading = monitor.run_probes()
    assert reading.metrics["failed_runs"] == 6 and reading.parts == (workspace.flow, f"{workspace.flow}/a")
    assert monitor.run_probes(2).metrics["failed_runs"] == 0 and list_recorded_runs(monitor) == sorted(
        run_ids
    )
    monitor.advance_clock(days=2)
    assert monitor.run_probes().parts == (f"{workspace.flow}/a",)
    workspace.client.delete(f"deployments/{workspace.deployments['a']}")
    assert monitor.run_probes().status == "ok"


def test_late_runs(workspace, probe):
    workspace.add_run(due_in=timedelta(minutes=-5))
    workspace.add_run(due_in=timedelta(hours=-1), tags=[TAG])
    assert workspace.build_check().run_probe(probe).status == "ok"
    run_id = workspace.add_run(due_in=timedelta(hours=-1))
    reading = workspace.build_check().run_probe(probe)
    assert reading.parts == (f"{workspace.flow}/a (late)",) and run_id in reading.message
    assert workspace.build_check(states="failed").run_probe(probe).status == "ok"
    workspace.set_states(run_id, "RUNNING")
    assert workspace.build_check().run_probe(probe).status == "ok"


def test_filters_and_first_probe(workspace, probe):
    def probe_status(**keys):
        return workspace.build_check(**keys).run_probe(replace(probe, dry_run=True)).status

    workspace.add_run("RUNNING", "FAILED", deployment="b")
    workspace.add_run("RUNNING", "COMPLETED", deployment="b", tags=["test"])
    workspace.add_run("RUNNING", "FAILED", deployment="b", tags=[TAG])
    workspace.add_run("RUNNING", "FAILED", tags=["prod"])
    assert probe_status(deployments=f"{workspace.flow}/a") == probe_status(tags=["prod", "eu"]) == "error"
    assert probe_status(deployments="b") == probe_status(tags="test") == probe_status(ignore="*/a") == "ok"
    assert probe_status(deployments="other/a") == probe_status(flows="misspelled") == "unknown"
    assert "with the tag 'misspelled'" in workspace.build_check(tags="misspelled").run_probe(probe).message
    assert probe_status(auth_string="pulse:incorrect") == "unknown"


def test_server_outage_keeps_parts(workspace, probe, monkeypatch):
    workspace.add_run("RUNNING", "FAILED")
    parts = workspace.build_check().run_probe(probe).parts

    def refuse_connection(*_, **__):
        raise ConnectionRefusedError

    monkeypatch.setattr("prefect_pulse.tasks.checks.http_source.fetch_url", refuse_connection)
    reading = workspace.build_check().run_probe(probe)
    assert reading.status == "critical" and reading.parts == parts != ()


def test_cloud_link_is_not_masked():
    account, workspace, run_id = (str(uuid4()) for _ in range(3))
    check = build_check(
        "prefect", url=f"https://api.prefect.cloud/api/accounts/{account}/workspaces/{workspace}"
    )
    link = mask_secrets(check._build_link(FlowRun.model_construct(id=run_id)))
    assert link == f"https://app.prefect.cloud/account/{account}/workspace/{workspace}/runs/flow-run/{run_id}"


def test_cloud_path_key_and_csrf_token(probe):
    def handle_request(request):
        if "csrf-token" in request.path:
            return Response({"token": "t"})
        return Response([]) if request.headers["prefect-csrf-token"] else Response("Missing CSRF token.", 403)

    with FakeServer(handle_request) as server:
        check = build_check("prefect", url=f"{server.url}/api/accounts/1/workspaces/2/", api_key="pnu_walrus")
        assert check.run_probe(probe).status == "ok"
    assert server.requests[-1].path == "/api/accounts/1/workspaces/2/flow_runs/filter"
    assert server.requests[-1].headers["authorization"] == "Bearer pnu_walrus"
    with FakeServer(lambda _: Response("<html>")) as server:
        assert "not from Prefect's API" in build_check("prefect", url=server.url).run_probe(probe).message


def test_own_server_is_a_warning_while_it_starts(probe):
    with reserve_closed_port() as port:
        endpoint = Endpoint.from_local_port(probe.home, port)
        check = build_check("prefect", url=endpoint.url, auth_string=endpoint.auth)
        statuses = [
            check.run_probe(replace(probe, now=probe.now + timedelta(minutes=minutes))).status
            for minutes in (0, 4, 5)
        ]
        assert statuses == ["warn", "warn", "critical"]
        other = build_check("prefect", url=endpoint.url, auth_string="admin:another-password")
        assert other.run_probe(replace(probe, saved_state={})).status == "critical"

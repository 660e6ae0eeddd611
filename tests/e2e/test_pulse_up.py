"""One real `pulse up` with its own server, shared by these tests. The last one stops it."""

import json
import shutil
import signal
import stat
from datetime import timedelta

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from fakes.anthropic import DIAGNOSIS, HANG, FakeAnthropic, build_tool_reply
from prefect_pulse.blocks.channels.base import Channel
from prefect_pulse.blocks.channels.slack.channel import SlackChannel
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.config.settings import Config
from prefect_pulse.store import Store, events, pause_state
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.orchestration.client import open_client, use_endpoint
from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.tasks.orchestration.saved_blocks import load_block
from prefect_pulse.tasks.upkeep import purge_runs
from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess

MARKUP = "![picture](picture.png) <b>bold</b>"
CHECKS = ("app", "slow", "quick", "unseen")
PROBES = f"""
import functools, os, pathlib

def probe(name):
    home = pathlib.Path(os.environ["PULSE_HOME"])
    with (home / f"{{name}}.probes").open("a") as counter:
        counter.write(".")
    broken = (home / f"{{name}}.broken").exists()
    return {{"status": "error" if broken else "ok", "message": "{MARKUP} password=hunter22"}}

app, slow, quick, unseen = (functools.partial(probe, name) for name in {CHECKS})
"""


@pytest.fixture(scope="module")
def llm():
    with FakeAnthropic() as llm:
        yield llm


@pytest.fixture(scope="module")
def toml(llm):
    checks = "".join(
        f'[checks.{name}]\ntype = "python"\nfunction = "probes:{name}"\nevery = "0.5s"\n' for name in CHECKS
    )
    return f'[brain]\nbase_url = "{llm.url}"\ntimeout = "10m"\n{checks}'


@pytest.fixture(scope="module")
def up(tmp_path_factory, llm, toml):
    directory = tmp_path_factory.mktemp("up")
    (directory / "probes.py").write_text(PROBES)
    (directory / "user").mkdir()
    env = {
        "ANTHROPIC_API_KEY": llm.key,
        "PYTHONPATH": str(directory),
        "HOME": str(directory / "user"),
        "PREFECT_HOME": str(directory / "user" / ".prefect"),
        "PREFECT_API_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{directory}/user/own.db",
    }
    with PulseProcess(Home(directory / "home"), toml, env) as up:
        yield up


@pytest.fixture(scope="module")
def read_store(up):
    """Return a function that calls a store function on the running Pulse's database."""
    store = Store.open_and_migrate(up.home)

    def read_store(function, *arguments, **options):
        with store.read_transaction() as db:
            return function(db, *arguments, **options)

    yield read_store
    store.close()


def get_monitor_run(up):
    running = wait_until(
        lambda: [run for run in up.list_runs("pulse", "RUNNING") if run["name"].startswith("monitor run")]
    )
    return running[-1]


def get_state(up, run):
    return up.call_api("GET", f"/flow_runs/{run['id']}")["state"]


def wait_for_final_state(up, run):
    def get_final_state():
        run_state = get_state(up, run)
        return run_state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and run_state

    return wait_until(get_final_state, 60)


def create_run(up, name, **body):
    return up.call_api("POST", f"/deployments/{up.get_deployment(name)['id']}/create_flow_run", body)


def get_artifacts(up, run):
    response = up.call_api("POST", "/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}})
    return {artifact["key"]: artifact for artifact in response}


def break_check(up, name):
    (up.home.path / f"{name}.broken").touch()


@pytest.fixture(scope="module")
def diagnosis_run(up, llm):
    """The run that diagnosed the check `app`, which stays broken."""
    llm.queue_replies(build_tool_reply(("check_history", {"check": "app"})))
    break_check(up, "app")
    return wait_until(
        lambda: [run for run in up.list_runs("respond", "COMPLETED") if run["name"] == "app"], 60
    )[0]


def test_banner_shows_url_and_checks_but_no_password(up):
    up.wait_for_output("unseen")
    assert f"http://127.0.0.1:{up.port}" in up.output
    assert "pulse env" in up.output
    assert up.auth.partition(":")[2] not in up.output
    assert "Flow run" not in up.output


def test_server_is_loopback_only_authenticated_and_private(up):
    listening = [
        connection.laddr
        for connection in up.server.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == [("127.0.0.1", up.port)]
    assert httpx.post(f"{up.api_url}/deployments/filter").status_code == 401
    for path in (up.home.prefect, up.home.prefect / "prefect.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert list((up.home.path.parent / "user").iterdir()) == []


def test_second_instance_is_rejected_with_pid(up):
    second = up.run_command("up")
    assert second.returncode == 2
    assert f"process {up.process.pid}" in second.stderr


def test_diagnosis_run_shows_tool_calls_as_tasks(up, diagnosis_run):
    run_filter = {"flow_runs": {"id": {"any_": [diagnosis_run["id"]]}}}
    wait_until(
        lambda: any(
            "check_history" in record["name"]
            for record in up.call_api("POST", "/task_runs/filter", run_filter)
        )
    )
    up.wait_for_output(DIAGNOSIS.splitlines()[0])

    logs = wait_until(
        lambda: [record for record in up.call_api("POST", "/logs/filter", {}) if MARKUP in record["message"]]
    )
    assert "hunter22" not in json.dumps([logs, up.call_api("POST", "/artifacts/filter", {})])


def test_monitor_run_updates_artifacts_in_place(up, diagnosis_run):
    run = get_monitor_run(up)
    wait_until(
        lambda: get_artifacts(up, run).get("pulse-incidents", {}).get("description") == "1 open incident."
    )
    wait_until(lambda: "2 calls" in get_artifacts(up, run)["pulse-cost"]["description"])
    worst = json.loads(get_artifacts(up, run)["pulse-status"]["data"])[0]
    assert (worst["Check"], worst["State"]) == ("app", "error")
    assert up.call_api("POST", "/artifacts/count", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}}) == 3


def test_browser_logs_in_shows_escaped_status_and_pauses_respond(up, read_store, diagnosis_run):
    ui = up.api_url.removesuffix("/api")
    status = wait_until(lambda: get_artifacts(up, get_monitor_run(up)).get("pulse-status"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(ui)
        page.fill("input", up.auth)
        page.keyboard.press("Enter")
        page.get_by_text("Logout").wait_for()

        incident_filter = {"flow_runs": {"state": {"name": {"any_": ["Incident"]}}}}
        wait_until(lambda: up.call_api("POST", "/flow_runs/count", incident_filter))
        page.goto(f"{ui}/v2/dashboard")
        expect(page.get_by_text("pulse-incident").first).to_be_visible(timeout=30_000)
        expect(page.get_by_text("0 failed or crashed")).to_have_count(0)

        page.goto(f"{ui}/v2/artifacts/key/pulse-audit")
        expect(page.get_by_text("Created pulse-audit")).to_be_visible(timeout=30_000)

        page.goto(f"{ui}/v2/artifacts/artifact/{status['id']}")
        expect(page.get_by_role("cell", name=MARKUP).first).to_be_visible(timeout=30_000)

        page.goto(f"{ui}/v2/deployments/deployment/{up.get_deployment('respond')['id']}")
        page.get_by_role("switch").first.click()
        wait_until(lambda: read_store(pause_state.is_paused, "respond"))
    assert all(url.startswith(ui) and "picture" not in url for url in requests)

    assert up.run_command("resume", "respond").returncode == 0
    wait_until(lambda: not up.get_deployment("respond")["paused"])
    wait_until(lambda: [item["active"] for item in up.get_deployment("respond")["schedules"]] == [True])


def test_hanging_llm_call_does_not_block_other_diagnoses(up, llm, read_store):
    llm.queue_replies(HANG)
    calls = len(llm.calls)
    break_check(up, "slow")
    wait_until(lambda: len(llm.calls) > calls)
    break_check(up, "quick")
    wait_until(lambda: read_store(events.find_events, types=["brain.answered"], about="quick"))
    assert not read_store(events.find_events, types=["brain"], about="slow")


def test_api_pause_ends_monitor_run_and_stops_checks(up, read_store):
    before, counter_file = get_monitor_run(up), up.home.path / "app.probes"
    up.call_api("POST", f"/deployments/{up.get_deployment('pulse')['id']}/pause_deployment")
    assert wait_for_final_state(up, before)["type"] == "COMPLETED"
    probes = counter_file.stat().st_size
    assert "Paused" in get_artifacts(up, before)["pulse-status"]["description"]
    assert up.run_command("env").returncode == 0  # which takes longer than the checks' interval
    assert counter_file.stat().st_size == probes

    up.run_command("resume", "pulse")
    wait_until(lambda: counter_file.stat().st_size > probes)
    assert get_monitor_run(up)["id"] != before["id"]
    assert [
        event.data["by"] for event in read_store(events.find_events, types=["switch"], about="pulse")
    ] == [
        "Prefect's UI or API",
        "the command line",
    ]


def test_api_runs_execute_and_cancelled_monitor_run_is_replaced(up):
    cancelled = get_monitor_run(up)
    manual_run, invalid_run = (
        create_run(up, "pulse"),
        create_run(up, "respond", parameters={"check": "token=hunter22"}),
    )
    up.call_api("POST", f"/flow_runs/{cancelled['id']}/set_state", {"state": {"type": "CANCELLING"}})

    assert wait_for_final_state(up, manual_run)["message"].startswith("4 checks: ")
    assert get_artifacts(up, manual_run).keys() == {"pulse-status", "pulse-incidents", "pulse-cost"}
    failure = wait_for_final_state(up, invalid_run)
    assert failure["type"] == "FAILED"
    assert failure["message"].startswith("there is no check") and "hunter22" not in failure["message"]
    assert wait_for_final_state(up, cancelled)["type"] == "CANCELLED"
    assert get_monitor_run(up)["id"] != cancelled["id"]


def test_pulse_run_delegates_to_running_pulse(up):
    result = up.run_command("run", "upkeep", "--json")
    assert result.returncode == 0
    run = up.call_api("GET", f"/flow_runs/{json.loads(result.stdout)['run_id']}")
    assert run["state_type"] == "COMPLETED"
    assert run["infrastructure_pid"].endswith(f":{up.process.pid}")


def test_reconcile_restores_deleted_deployment_and_removes_only_tagged_ones(up):
    flow_id = up.call_api("POST", "/flows/", {"name": "other"})["id"]
    up.call_api("POST", "/deployments/", {"name": "foreign", "flow_id": flow_id})
    up.call_api("POST", "/deployments/", {"name": "obsolete", "flow_id": flow_id, "tags": ["prefect-pulse"]})
    up.call_api("DELETE", f"/deployments/{up.get_deployment('upkeep')['id']}")

    expected = {*build_deployments(ResolvedConfig(up.home, Config.read_file(up.home.config))), "foreign"}
    wait_until(
        lambda: (
            {deployment["name"] for deployment in up.call_api("POST", "/deployments/filter", {})} == expected
        )
    )


def test_saved_block_loads_with_secret(up):
    config = Config.read_file(up.home.config)
    with use_endpoint(Endpoint.from_environment(up.home, config)):
        SlackChannel(channel="C0123456", token="xoxb-saved-0123456789").save("ops")

    block = load_block(up.home, config, Channel, {"block": "Slack-Channel/ops"}, "channels.ops")
    assert (block.channel, block.token.get_secret_value()) == ("C0123456", "xoxb-saved-0123456789")
    with pytest.raises(PulseError, match="has no Block slack-channel/other"):
        load_block(up.home, config, Channel, {"block": "slack-channel/other"}, "channels.ops")


def test_purge_runs_deletes_only_expired_tagged_runs_and_artifacts(up):
    flow_id = up.call_api("POST", "/flows/", {"name": "other"})["id"]

    def create_finished_run(days_ago, tags):
        due_at = (get_utc_now() - timedelta(days=days_ago)).isoformat()
        due = {"type": "SCHEDULED", "state_details": {"scheduled_time": due_at}}
        run = up.call_api("POST", "/flow_runs/", {"flow_id": flow_id, "tags": tags, "state": due})
        up.call_api(
            "POST", f"/flow_runs/{run['id']}/set_state", {"state": {"type": "COMPLETED"}, "force": True}
        )
        up.call_api("POST", "/artifacts/", {"key": "note", "data": "text", "flow_run_id": run["id"]})
        return run

    old, recent, foreign = (
        create_finished_run(40, ["prefect-pulse"]),
        create_finished_run(20, ["prefect-pulse"]),
        create_finished_run(40, []),
    )
    with use_endpoint(Endpoint.from_local_port(up.home, up.port)), open_client() as client:
        assert purge_runs(client, get_utc_now() - timedelta(days=30)) == 1
        assert [bool(get_artifacts(up, run)) for run in (old, recent, foreign)] == [False, True, True]
        purge_runs(client, get_utc_now() - timedelta(days=30), max_count=0)
    remaining_ids = {run["id"] for run in up.call_api("POST", "/flow_runs/filter", {})}
    assert remaining_ids >= {foreign["id"], get_monitor_run(up)["id"]}
    assert not remaining_ids & {old["id"], recent["id"]}


def test_hung_server_does_not_delay_diagnosis_and_killed_server_restarts(up, read_store):
    server, before = up.server, get_monitor_run(up)
    server.send_signal(signal.SIGSTOP)
    break_check(up, "unseen")
    up.wait_for_output("unseen is failing")
    wait_until(lambda: read_store(events.find_events, types=["brain.answered"], about="unseen"))

    server.kill()
    up.wait_for_output("was ended by signal 9")
    up.wait_for_output("Prefect is ready", min_count=2, timeout=120)
    assert up.server.pid != server.pid
    assert get_monitor_run(up)["id"] == before["id"]
    run_filter = {
        "flow_runs": {"id": {"any_": [create_run(up, "respond", parameters={"check": "app"})["id"]]}}
    }
    wait_until(lambda: up.call_api("POST", "/task_runs/count", run_filter), 60)
    assert "Traceback" not in up.output


def test_restart_after_sigkill_keeps_pause_and_crashes_abandoned_run(up):
    dead = get_monitor_run(up)
    up.call_api("POST", f"/deployments/{up.get_deployment('upkeep')['id']}/pause_deployment")
    up.kill_process()
    up.start()
    assert up.list_orphans() == []
    assert wait_for_final_state(up, dead)["type"] == "CRASHED"
    assert get_monitor_run(up)["id"] != dead["id"]
    assert up.get_deployment("upkeep")["paused"]


def test_catch_up_starts_latest_scheduled_run_and_drops_others(up, read_store):
    # End an hour ago, since this hour's scheduled run may have started during these tests.
    deployment, replaced, end = (
        up.get_deployment("pulse"),
        get_monitor_run(up),
        get_utc_now() - timedelta(hours=1),
    )
    hours = {"start_time": (end - timedelta(hours=9)).isoformat(), "end_time": end.isoformat(), "min_runs": 9}
    up.call_api("POST", f"/deployments/{deployment['id']}/schedule", hours)

    assert wait_for_final_state(up, replaced)["type"] == "COMPLETED"
    assert get_monitor_run(up)["auto_scheduled"]
    assert [event.data["runs"] for event in read_store(events.find_events, types=["run.dropped"])] == [8]


def test_port_edit_moves_server_and_sigint_leaves_no_process(up, toml):
    old, up.port = up.server, find_free_port()
    up.write_config(toml)
    up.wait_for_output(f"Prefect is ready at http://127.0.0.1:{up.port}", timeout=120)
    assert not old.is_running()
    assert get_monitor_run(up)

    assert up.stop(signal.SIGINT) == 0
    assert up.list_orphans() == []
    assert "Traceback" not in up.output

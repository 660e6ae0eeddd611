"""The heartbeat, a scheduled task, chat, the API and pausing, under the real `pulse up`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import sync_playwright

from fakes.anthropic import FakeAnthropic
from fakes.slack import FakeSlack
from prefect_pulse.models.common.home import Home
from prefect_pulse.store import Store, incidents, pause_state
from prefect_pulse.tasks.intake.run_recovery import recover_lost_runs
from prefect_pulse.tasks.orchestration.client import open_client, use_endpoint
from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.tasks.runtime.context import Runtime
from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess

PAUSE_SYNC_TIMEOUT_S = 30  # generous, for a busy machine


@pytest.fixture(scope="module")
def slack():
    with FakeSlack() as slack:
        yield slack


@pytest.fixture(scope="module")
def llm():
    with FakeAnthropic() as llm:
        yield llm


@pytest.fixture(scope="module")
def webhook_port():
    return find_free_port()


@pytest.fixture(scope="module")
def up(tmp_path_factory, slack, llm, webhook_port):
    toml = f"""
[brain]
base_url = "{llm.url}"
{slack.to_toml(allowed_users=[slack.user])}
[checks.plex]
type = "command"
command = ["true"]
[intake]
port = {webhook_port}
[digests]
morning = false
[heartbeat]
every = "3650d"
[tasks.homelab]
cron = "0 0 29 2 *"
prompt = "Plex is {{plex_status}}."
"""
    with PulseProcess(Home(tmp_path_factory.mktemp("home")), toml, {"ANTHROPIC_API_KEY": llm.key}) as up:
        wait_until(lambda: slack.connected)
        yield up


def wait_for_pause_state(up, paused):
    def is_synchronized():
        with store.read_transaction() as db:
            return (
                pause_state.is_paused(db, "heartbeat") == up.get_deployment("heartbeat")["paused"] == paused
            )

    store = Store.open_and_migrate(up.home)
    wait_until(is_synchronized, PAUSE_SYNC_TIMEOUT_S)
    store.close()


def test_healthy_first_start_makes_no_call_and_sends_nothing(up, slack, llm):
    assert up.run_command("run", "evening-summary").returncode == 0
    assert (slack.messages, llm.calls) == ([], [])


def test_api_runs_scheduled_task_deployment(up, slack, llm):
    llm.queue_replies("All is well with Plex.")
    deployment = up.call_api("GET", "/deployments/name/scheduled-task/homelab")
    up.call_api("POST", f"/deployments/{deployment['id']}/create_flow_run", {})
    wait_until(lambda: any("All is well with Plex." in text for text in slack.get_texts()), 60)
    assert "Plex is ok." in repr(llm.calls[-1])


def test_heartbeat_is_sent_to_last_conversation(up, slack, llm):
    slack.send_message("status", conversation=slack.direct_conversation)
    wait_until(lambda: slack.messages[-1]["channel"] == slack.direct_conversation)
    llm.queue_replies("STATUS: CHAT_YES\nREASON: news\nCONTENT: The backup is late.")
    assert up.run_command("run", "heartbeat").returncode == 0
    assert ("The backup is late." in slack.get_texts()[-1], slack.messages[-1]["channel"]) == (
        True,
        slack.direct_conversation,
    )
    assert "heartbeat.done" in up.run_command("why", "heartbeat").stdout


def start_example(up, language, number, webhook_port=0):
    """Start a code block of docs/api.md."""
    page = (Path(__file__).parents[2] / "docs/api.md").read_text().replace(":4201", f":{webhook_port}")
    code = re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)[number]
    if language == "sh":
        command = ["bash", "-ec", f'pulse() {{ "{sys.executable}" -m prefect_pulse "$@"; }}\n{code}']
        env = up.env
    else:
        command, env = (
            [sys.executable, "-c", code],
            up.env | Endpoint.from_local_port(up.home, up.port).environment,
        )
    return subprocess.Popen(command, env=env, cwd=up.home.path, stdout=subprocess.PIPE, text=True)


def read_output(example):
    output = example.communicate(timeout=90)[0]
    assert example.returncode == 0, output
    return output


def test_api_docs_examples_start_flows_and_open_incidents(up, slack, llm, webhook_port):
    def wait_for_messages(text):
        return wait_until(lambda: [message for message in slack.get_texts() if text in message], 60, text)

    def finish_watched_run(state):
        run = up.call_api("POST", "/flow_runs/", {"flow_id": flow["id"], "tags": ["watched"]})
        up.call_api("POST", f"/flow_runs/{run['id']}/set_state", {"state": state, "force": True})

    llm.queue_replies(*["Likely cause: the volume is full."] * 4)
    by_curl, by_python = start_example(up, "sh", 0), start_example(up, "python", 0)
    read_output(start_example(up, "python", 1))
    flow = up.call_api("POST", "/flows/", {"name": "etl"})
    finish_watched_run({"type": "FAILED", "message": "OSError: no space left"})
    [message] = wait_for_messages("prefect/etl is failing")
    assert "no space left" in message
    assert "the volume is full" in message
    finish_watched_run({"type": "COMPLETED"})

    responses = read_output(start_example(up, "sh", 1, webhook_port))
    assert re.findall(r'"outcomes":{"(\w+)"', responses) == ["opened", "recovered"]
    assert read_output(by_curl).startswith("COMPLETED\n")
    assert re.match(r"Completed .*plex", read_output(by_python), re.S)
    assert wait_for_messages("webhook/backup has recovered")
    assert wait_for_messages("prefect/etl has recovered")


def test_crashed_intake_run_is_recovered(up):
    crashed = {"parameters": {"body": {"name": "raid", "token": "abc"}}, "state": {"type": "CRASHED"}}
    run = up.call_api("POST", f"/deployments/{up.get_deployment('intake')['id']}/create_flow_run", crashed)
    runtime = Runtime(up.home)
    with use_endpoint(Endpoint.from_local_port(up.home, up.port)), open_client() as client:
        recover_lost_runs(runtime, client)
    run = up.call_api("GET", f"/flow_runs/{run['id']}")
    assert (run["state_name"], run["parameters"]["body"]) == ("Taken", {"name": "raid", "token": "***"})
    with runtime.store.read_transaction() as db:
        assert incidents.list_open_checks(db) == ["webhook/raid"]
    runtime.store.close()


@pytest.mark.parametrize(
    ("body", "state_name"),
    [('{"name": "x", "status": "ok", "message": "token=hunter2"}', "Taken"), ("token=hunter2", "Refused")],
)
def test_intake_run_body_is_masked_after_ingestion(up, body, state_name):
    path = f"/deployments/{up.get_deployment('intake')['id']}/create_flow_run"
    run_path = f"/flow_runs/{up.call_api('POST', path, {'parameters': {'body': body}})['id']}"
    wait_until(lambda: up.call_api("GET", run_path)["state_name"] == state_name, 60)
    run = up.call_api("GET", run_path)
    assert "token=***" in run["parameters"]["body"]
    assert "hunter2" not in repr(run)


def test_deployments_reject_invalid_parameter_by_name(up):
    with httpx.Client(base_url=up.api_url, auth=tuple(up.auth.split(":")), verify=False) as client:
        for deployment in up.call_api("POST", "/deployments/filter", {}):
            for name in ("misspelt", *deployment["parameter_openapi_schema"]["properties"]):
                path = f"/deployments/{deployment['id']}/create_flow_run"
                response = client.post(path, json={"parameters": {name: 1.5}})
                assert (response.status_code, name in response.text) == (409, True), response.text


@pytest.mark.timeout(400)
def test_pause_from_ui_api_cli_and_chat_survives_restart(up, slack):
    ui, deployment = up.api_url.removesuffix("/api"), up.get_deployment("heartbeat")["id"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(ui)
        page.fill("input", up.auth)
        page.keyboard.press("Enter")
        page.get_by_text("Logout").wait_for()
        page.goto(f"{ui}/v2/deployments/deployment/{deployment}")
        page.get_by_role("switch").first.click()
        wait_for_pause_state(up, paused=True)
    assert "Paused: heartbeat" in up.run_command("status").stdout

    up.run_command("resume", "heartbeat")
    wait_for_pause_state(up, paused=False)
    up.call_api("POST", f"/deployments/{deployment}/pause_deployment")
    wait_for_pause_state(up, paused=True)
    slack.send_message("@pulse resume heartbeat")
    wait_for_pause_state(up, paused=False)
    slack.send_message("Turn off the heartbeat.", conversation=slack.direct_conversation)
    wait_for_pause_state(up, paused=True)

    up.kill_process()
    up.start()
    wait_for_pause_state(up, paused=True)

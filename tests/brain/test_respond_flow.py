import socket
import time

import pytest
from brain_harness import CHECKS_TOML, make_alert, open_harness
from markdown_it import MarkdownIt
from prefect import flow, get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, LogFilter
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_API_URL, temporary_settings

from fakes.anthropic import DIAGNOSIS, build_error_response, build_tool_reply
from prefect_pulse.blocks.brain import Brain
from prefect_pulse.flows.respond import respond
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.notifications.notification import Purpose
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.orchestration.task import run_as_task
from support.polling import find_free_port, wait_until

pytestmark = pytest.mark.usefixtures("prefect_api")


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        yield harness


def test_respond_flow_records_tasks_diagnosis_and_cost(harness):
    hostile = "It says password=hunter2\n```\n![x](http://127.0.0.1:1/x.png) <img src=x>"
    harness.model.queue_replies(build_tool_reply(("past_incidents", {"check": "web"})), hostile)
    wake_id = harness.enqueue_request()
    state = respond(wake_id, return_state=True)
    assert state.is_completed() and harness.get_added_sections(wake_id)

    run_filter = {"any_": [state.state_details.flow_run_id]}
    with get_client(sync_client=True) as client:

        def list_task_names():
            runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id=run_filter))
            return sorted(run.name.rpartition("-")[0] for run in runs if run.state_type == "COMPLETED")

        def read_logs():
            return "\n".join(log.message for log in client.read_logs(LogFilter(flow_run_id=run_filter)))

        steps = ["check-cache-and-limits", "claim-request", "collect-evidence", "call-llm", "store-diagnosis"]
        turns = ["claude-haiku-5-5", "past_incidents", "claude-haiku-5-5"]
        wait_until(lambda: list_task_names() == sorted(steps + turns))
        wait_until(lambda: "Diagnosed (2 calls" in read_logs())
        (artifact,) = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=run_filter))
        assert "hunter2" not in read_logs() + artifact.data
    assert "2 calls" in artifact.data and "past_incidents" in artifact.data
    assert "<img" not in MarkdownIt().render(artifact.data)


def test_respond_without_parameters_processes_pending_requests(harness):
    harness.model.queue_replies(DIAGNOSIS, build_error_response(529))
    first, second = harness.enqueue_request(make_alert("web")), harness.enqueue_request(make_alert("db"))
    assert [diagnosis.outcome for diagnosis in respond.fn().diagnoses] == ["answered", "overloaded"]
    assert (harness.get_outcome(first), harness.get_outcome(second)) == ("answered", "overloaded")


def test_respond_fails_on_llm_error_and_skips_during_backoff(harness):
    harness.configure_brain(key="a-mistyped-key")
    wake_id = harness.enqueue_request()
    state = respond(wake_id, return_state=True)
    assert state.is_failed() and "HTTP 401" in state.message and harness.get_added_sections(wake_id) == ()
    state = respond(harness.enqueue_request(), return_state=True)
    assert state.name == "Skipped" and "backing off" in state.message


def test_respond_with_check_notifies_its_channel(harness):
    channels = '[channels.main]\ntype = "terminal"\n[channels.dba]\ntype = "terminal"\nchecks = "db"'
    harness.configure_brain(extra_toml=CHECKS_TOML + channels)
    assert respond(check="db", return_state=True).message == DIAGNOSIS
    notification = harness.query_store(outbox.get_notification, 1)
    assert harness.query_store(outbox.get_notification, 2) is None
    assert (notification.channel, notification.purpose, notification.checks) == (
        "dba",
        Purpose.REPLY,
        ("db",),
    )
    assert DIAGNOSIS in notification.message.to_plain_text()


@pytest.mark.parametrize(
    ("parameters", "expected_error"),
    [
        ({"check": "wbe"}, "no check 'wbe'; did you mean 'web'"),
        ({"wake_id": 10**30}, "there is no diagnosis request"),
        ({"wake_id": 1, "check": "web"}, "not both"),
        ({"check": "web"}, "no LLM is configured"),
    ],
)
def test_respond_rejects_invalid_run(harness, parameters, expected_error):
    harness.write_config(CHECKS_TOML)
    with pytest.raises(PulseError, match=expected_error):
        respond(**parameters)


def test_task_runs_once_and_keeps_result_when_logging_fails():
    calls = []

    def raise_error(result):
        raise ConnectionError

    @flow
    def run_flow():
        return run_as_task("step", lambda: calls.append(1) or "the diagnosis", raise_error)

    assert (run_flow(), calls) == ("the diagnosis", [1])


def test_diagnosis_is_stored_when_api_becomes_unavailable(harness):
    harness.model.queue_replies(build_tool_reply(("past_incidents", {"check": "web"})))
    wake_id = harness.enqueue_request()

    @flow
    def respond_without_api():
        api = FlowRunContext.get().client._client
        real_url, api.base_url = api.base_url, f"http://127.0.0.1:{find_free_port()}/api"
        with temporary_settings({PREFECT_API_URL: str(api.base_url), "PREFECT_CLIENT_MAX_RETRIES": 0}):
            respond.fn(wake_id)
        api.base_url = real_url

    respond_without_api()
    assert harness.get_added_sections(wake_id)[0].text == DIAGNOSIS


def test_diagnosis_does_not_wait_for_unresponsive_api(harness):
    wake_id = harness.enqueue_request()

    @flow
    def measure_diagnosis(port: int):
        api = FlowRunContext.get().client._client
        real_url, api.base_url = api.base_url, f"http://127.0.0.1:{port}/api"
        start_time = time.monotonic()
        run_diagnosis(harness.runtime, wake_id)
        api.base_url = real_url
        return time.monotonic() - start_time

    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        assert measure_diagnosis(silent_server.getsockname()[1]) < 20
        silent_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent_server.accept()
    assert harness.get_added_sections(wake_id)[0].text == DIAGNOSIS


def test_saved_block_omits_environment_api_key(harness, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", harness.model.key)
    Brain(base_url=harness.model.url, timeout="90s", monthly_budget_usd=2).save("main", overwrite=True)
    loaded = Brain.load("main")
    assert (loaded.api_key, loaded.timeout.total_seconds(), loaded.monthly_budget_usd) == (None, 90, 2)
    assert loaded.verify_connection()

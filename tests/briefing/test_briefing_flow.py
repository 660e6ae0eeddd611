import json
from datetime import timedelta

from briefing_harness import BriefingHarness, build_collector_toml
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.context import TaskRunContext
from prefect.task_engine import SyncTaskRunEngine

from prefect_pulse.flows.briefing import briefing
from prefect_pulse.tasks.briefing import collector_run
from prefect_pulse.tasks.orchestration.patches import flush_api_queues
from prefect_pulse.tasks.orchestration.task import RetryableError, RetryPolicy, task
from support.polling import find_free_port, wait_until

FUNCTIONS = """\
import threading, time
from datetime import timedelta
from prefect_pulse.blocks.collectors.errors import TransientError

barrier, attempts, release = threading.Barrier(2), {}, threading.Event()

def record_attempt(context):
    attempts.setdefault(context.name, []).append(time.monotonic())
    (context.home.path / f"{context.name}.runs").write_text("x" * len(attempts[context.name]))
    return attempts[context.name]

def wait_at_barrier():
    barrier.wait(20)
    return ["Met"]

def raise_short_retry_after(context):
    if record_attempt(context)[-1] - attempts[context.name][0] < 0.7:
        raise TransientError("slow down", timedelta(seconds=0.7))
    return ["Biopsy"]

def raise_long_retry_after(context):
    record_attempt(context)
    raise TransientError("slow down", timedelta(hours=1))

def raise_value_error(context):
    record_attempt(context)
    raise ValueError("cannot read Biopsy")

def block_thread(context):
    record_attempt(context)
    release.wait(60)
"""


def build_function_toml(name, target, extra_toml=""):
    return f'[collectors.{name}]\ntype = "python"\nfunction = "graph_sources:{target}"\n{extra_toml}\n'


def read_flow_run(state, task_count):
    """Return a flow run's task runs by name, its log messages, and its artifacts by key."""
    run_id, client = state.state_details.flow_run_id, get_client(sync_client=True)
    flush_api_queues(10)

    def get_finished_tasks():
        tasks = client.read_task_runs(flow_run_filter=filters.FlowRunFilter(id={"any_": [run_id]}))
        done = [row for row in tasks if row.state and row.state.is_final()]
        return len(done) == task_count and {row.name: row for row in tasks}

    with client:
        tasks = wait_until(get_finished_tasks)
        logs = client.read_logs(filters.LogFilter(flow_run_id={"any_": [run_id]}))
        artifacts = client.read_artifacts(
            artifact_filter=filters.ArtifactFilter(flow_run_id={"any_": [run_id]})
        )
    return tasks, [row.message for row in logs], {row.key: row.data for row in artifacts}


def test_flow_records_graph_and_retries_without_private_data(configure, prefect_api, monkeypatch):
    monkeypatch.setattr(collector_run, "INITIAL_BACKOFF", timedelta(seconds=0.05))
    toml = (
        '[briefing]\nchannel = "terminal"\n'
        + build_function_toml("left", "wait_at_barrier")
        + build_function_toml("right", "wait_at_barrier")
    )
    toml += build_function_toml(
        "throttled", "raise_short_retry_after", "private = true"
    ) + build_function_toml("wrong", "raise_value_error", "private = true")
    toml += build_function_toml("banned", "raise_long_retry_after") + build_function_toml(
        "hangs", "block_thread", 'timeout = "1s"'
    )
    toml += (
        build_collector_toml("flaky", "retries = 2")
        + '[collectors.absent]\ntype = "command"\ncommand = ["no-such-program"]'
    )
    harness = BriefingHarness(configure, toml, flaky="locked")
    (harness.home / "graph_sources.py").write_text(FUNCTIONS)

    state = briefing(return_state=True)
    assert state.name == "Sent"
    tasks, logs, artifacts = read_flow_run(state, task_count=11)
    assert {name: (row.state_name, row.run_count) for name, row in tasks.items()} == {
        "preflight": ("Completed", 1),
        "preflight: LLM": ("Skipped", 1),
        "left": ("Completed", 1),
        "right": ("Completed", 1),
        "throttled": ("Completed", 2),
        "wrong": ("Failed", 1),
        "banned": ("Failed", 1),
        "hangs": ("Failed", 1),
        "flaky": ("Failed", 3),
        "absent": ("Stub", 1),
        "secretary": ("Sent", 1),
    }
    names = {row.id: name for name, row in tasks.items()}
    upstream_names = {
        name: {names[upstream.id] for upstream in row.task_inputs.get("wait_for", [])}
        for name, row in tasks.items()
    }
    assert upstream_names["left"] == upstream_names["flaky"] == {"preflight"}
    assert upstream_names["secretary"] == tasks.keys() - {"preflight", "secretary"}
    assert harness.count_runs("flaky") == 3
    assert harness.get_breaker("flaky").failures == 1
    assert harness.get_breaker("throttled").failures == 0

    assert "Biopsy" in harness.sent_texts[0]
    assert "Met" in artifacts["briefing"]
    assert "1 private item" in artifacts["briefing"]
    assert logs
    assert "Biopsy" not in repr((state, tasks, logs, artifacts))
    statuses = {row["Collector"]: row for row in json.loads(artifacts["pulse-collectors"])}
    assert (statuses["flaky"]["Status"], statuses["flaky"]["Breaker"]) == (
        "failed",
        "closed, 1 of 3 failures",
    )


def test_flow_resets_breaker_by_parameter(configure, prefect_api):
    harness = BriefingHarness(configure, build_collector_toml("a"), a="down")
    for _ in range(3):
        harness.run_briefing()
    harness.set_items(a=["Sign"])
    assert briefing(reset="a", return_state=True).name == "Sent"
    assert "Sign" in harness.sent_texts[-1]


def test_cli_runs_retries_and_resets_without_prefect(configure, pulse, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{find_free_port()}/api")
    harness = BriefingHarness(
        configure,
        build_collector_toml("todo") + build_collector_toml("flaky", "retries = 1"),
        todo=["Sign"],
        flaky="locked",
    )
    process = pulse("run", "briefing", "-p", "force=true")
    assert process.returncode == 0, process.stderr
    assert "• Sign (todo)" in process.stdout
    assert harness.count_runs("flaky") == 2
    assert "closed, 1 of 3 failures" in pulse("status").stdout
    assert "is reset" in pulse("breaker", "reset", "flaky").stdout
    assert harness.get_breaker("flaky").failures == 0


def test_retry_waits_for_retry_after_outside_flow_run(configure, monkeypatch):
    monkeypatch.setattr(collector_run, "INITIAL_BACKOFF", timedelta(seconds=0.01))
    harness = BriefingHarness(configure, build_function_toml("limited", "raise_short_retry_after"))
    (harness.home / "graph_sources.py").write_text(FUNCTIONS)
    assert harness.run_briefing().state_name == "Sent"
    assert (harness.count_runs("limited"), harness.get_breaker("limited").failures) == (2, 0)


def test_submitted_task_continues_retries_after_prefect_fails(prefect_api, monkeypatch):
    attempts = []

    @task("flaky")
    def fail_twice():
        attempts.append(bool(TaskRunContext.get()))
        if len(attempts) < 3:
            raise RetryableError
        return "done"

    def raise_connection_error(*_):
        raise ConnectionError

    @flow
    def submit_task():
        return fail_twice.submit(retries=RetryPolicy([0.01, 0.01])).get_result()

    monkeypatch.setattr(SyncTaskRunEngine, "handle_retry", raise_connection_error)
    assert submit_task() == "done"
    assert attempts == [True, False, False]

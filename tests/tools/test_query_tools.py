from datetime import timedelta

import pytest

from prefect_pulse.models.brain.transcript import ToolRequest
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import SECOND, get_utc_now
from prefect_pulse.store import events
from prefect_pulse.tasks.brain.check_tools import build_all_tools
from prefect_pulse.tasks.brain.query_tools import build_query_tools
from prefect_pulse.tasks.logs import search
from prefect_pulse.tasks.operations.changes import record_change
from prefect_pulse.tasks.tools import QUERY_TOOL_NAMES
from prefect_pulse.tasks.tools.tool import execute_tool

CHECKS = "".join(f'[checks.{name}]\ntype = "log"\npath = "{name}.log"\n' for name in ("app", "payroll"))


@pytest.fixture
def runtime(configure):
    return configure(
        f'timezone = "UTC"\n{CHECKS}[checks.system]\ntype = "log"\nsystem = true\npath = "app.log"'
    )


def call_tool(runtime, name, visible=None, **arguments):
    only = None if visible is None else {check: runtime.resolved.checks[check] for check in visible}
    tools = {tool.name: tool for tool in build_query_tools(runtime, only)}
    return execute_tool(tools, ToolRequest(id="1", name=name, input=arguments)).text


def test_search_tails_and_filters_by_text_and_time(runtime, monkeypatch):
    monkeypatch.setattr(search, "MAX_SEARCH_BYTES", 400_000)
    start = get_utc_now().replace(microsecond=0) - timedelta(hours=10)
    lines = [
        f"{start + index * SECOND:%Y-%m-%d %H:%M:%S} INFO order {index} [paid]" for index in range(30_000)
    ]
    lines.insert(1002, "    continued")
    (runtime.home.path / "app.log").write_text("\n".join(lines) + "\n")

    def search_lines(**arguments):
        return call_tool(runtime, "search_logs", check="app", **arguments).splitlines()

    assert search_lines(limit=2)[1:] == lines[-2:]
    assert search_lines(text="ORDER 29990 [")[-1] == lines[-10]
    assert search_lines(since=lines[1000][:19], until=lines[1001][:19])[1:] == lines[1000:1003]
    assert search_lines(text="order 5 [") == [
        "Only a part was searched; narrow `since` and `until`.",
        "No line matches.",
    ]
    assert "expected a time" in search_lines(since="yesterday")[0]


def test_search_reveals_no_secret_and_accepts_no_path(runtime):
    key = "-----BEGIN PRIVATE KEY-----\nMIIEhunter\n-----END PRIVATE KEY-----\n"
    (runtime.home.path / "app.log.1").write_text("INFO rotated\n")
    (runtime.home.path / "app.log").write_text(f"INFO login password=hunter2x\n{key}INFO done\n")
    output = call_tool(runtime, "search_logs", check="app")
    assert "hunter" not in output
    assert "INFO done" in output and "INFO rotated" in output
    assert call_tool(runtime, "search_logs", check="app", text="hunter") == "No line matches."
    assert "Invalid arguments" in call_tool(runtime, "search_logs", check="app", path="payroll.log")
    assert "has no check" in call_tool(runtime, "search_logs", check="system")


def test_metric_history_lists_means(simulate):
    sim = simulate(CHECKS)
    sim.now = get_utc_now() - timedelta(minutes=10)
    sim.probe_until_confirmed(app=Reading(status=Status.OK, message="", metrics={"errors_per_minute": 7}))
    sim.recorder.flush_states()
    lines = call_tool(sim.runtime, "metric_history", check="app").splitlines()
    assert lines[1] == "time,errors_per_minute"
    assert lines[2].endswith(",7")


def test_peer_reaches_only_visible_checks(runtime):
    for text, checks in [("deploy v2", ["app"]), ("salary import", ["payroll"]), ("salary host moved", [])]:
        record_change(runtime, text, checks, get_utc_now())
    with runtime.store.write_transaction() as db:
        events.add_event(db, "alert.held", "app", "Suppressed, because payroll fails.", get_utc_now())
    for name in ("list_changes", "list_events"):
        assert "salary import" in call_tool(runtime, name)
        output = call_tool(runtime, name, ["app"])
        assert "deploy v2" in output
        assert "salary" not in output and "payroll" not in output
        assert "deploy" not in call_tool(runtime, name, [])
    for name in QUERY_TOOL_NAMES:
        assert "has no check" in call_tool(runtime, name, ["app"], check="payroll")


def test_user_tool_replaces_query_tool(configure):
    assert {tool.name for tool in build_query_tools(configure(CHECKS))} == QUERY_TOOL_NAMES
    runtime = configure(f'{CHECKS}[tools.search_logs]\ndescription = "Mine"\ncommand = ["true"]')
    assert [tool.description for tool in build_all_tools(runtime) if tool.name == "search_logs"] == ["Mine"]

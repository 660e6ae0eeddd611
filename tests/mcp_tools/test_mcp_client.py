import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import time_machine
from heartbeat.heartbeat_harness import open_harness
from hypothesis import given
from hypothesis import strategies as st

from fakes import mcp_server
from fakes.anthropic import build_tool_reply
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.brain.transcript import ToolRequest
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.mcp import McpToolDefinition, build_tool_name
from prefect_pulse.store import alerts, events
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.tasks.brain import user_tools
from prefect_pulse.tasks.brain.check_tools import build_all_tools
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.mcp import pool
from prefect_pulse.tasks.mcp.definitions import select_tools
from prefect_pulse.tasks.mcp.diagnostics import diagnose_mcp_servers
from prefect_pulse.tasks.tools import BUILT_IN_TOOL_NAMES, QUERY_TOOL_NAMES
from prefect_pulse.tasks.tools.tool import MAX_OUTPUT_LENGTH, Tool, execute_tool
from support.polling import find_free_port, wait_until
from support.web_site import serve_site


@pytest.fixture(autouse=True)
def close_connections():
    yield
    pool.POOL.close_all()


def format_server(*tools, name="fake", arguments=(), extra=""):
    command = [sys.executable, "-IS", mcp_server.__file__, *arguments]
    return f"[mcp.{name}]\ncommand = {json.dumps(command)}\ntools = {json.dumps(tools)}\n{extra}\n"


def get_tools(runtime, **options):
    return {tool.name: tool for tool in build_all_tools(runtime, **options) if "__" in tool.name}


def call_tool(tools, name, /, **arguments):
    return execute_tool(tools, ToolRequest(id="1", name=name, input=arguments))


def list_started_pids(runtime):
    return [int(line) for line in (runtime.home.path / "starts").read_text().split()]


def wait_until_stopped(runtime):
    wait_until(lambda: not any(map(psutil.pid_exists, list_started_pids(runtime))), 10)


def test_only_allowlisted_tools_are_offered_and_callable(configure):
    runtime = configure("[checks]\n" + format_server("echo", "files.read/all"))
    tools = get_tools(runtime)
    echo_name, sanitized_name = tools
    assert echo_name == "fake__echo" and sanitized_name.startswith("fake__files_read_all_")
    assert call_tool(tools, sanitized_name, text="hello") == ("hello", False)
    assert call_tool(tools, "fake__delete").failed
    assert "'text' is a required property" in call_tool(tools, "fake__echo").text

    runtime.resolved = configure("[checks]\n" + format_server("files.read/all")).resolved
    assert "not in the allowlist" in call_tool(tools, "fake__echo", text="hello").text
    assert (runtime.home.path / "calls").read_text() == "files.read/all\n"


def test_diagnosis_calls_mcp_tool(configure):
    with open_harness(configure) as harness:
        harness.configure_heartbeat(format_server("echo"))
        runtime, now = harness.runtime, get_utc_now()
        get_tools(runtime)
        fields = {"check": "nas", "summary": "It failed", "severity": "error", "transition": "opened"}
        with runtime.store.write_transaction() as db:
            alerts.add_alert(db, Alert(key="nas/1", raised_at=now, **fields))
            request = DiagnosisRequest(created_at=now, alert_ids=[alerts.list_pending(db)[0].id])
            request_id = diagnosis_requests.add_request(db, request)
        harness.model.queue_replies(build_tool_reply(("fake__echo", {"text": "DEGRADED"})), "It is degraded.")
        assert run_diagnosis(runtime, request_id).outcome == "answered"
    assert harness.tool_results == ["DEGRADED"]


def test_listing_is_cached_and_keeps_no_server_alive(configure):
    toml = "[checks]\n" + format_server("echo", extra='idle_timeout = "1s"')
    runtime = configure(toml)
    assert get_tools(runtime)
    wait_until_stopped(runtime)
    tools = get_tools(configure(toml))
    assert len(list_started_pids(runtime)) == 1

    for _ in range(3):
        assert call_tool(tools, "fake__echo", text="hello") == ("hello", False)
    assert len(list_started_pids(runtime)) == 2
    wait_until_stopped(runtime)
    wait_until(lambda: all(thread.name != "pulse-mcp" for thread in threading.enumerate()), 10)


def test_child_gets_only_minimal_environment_and_results_are_masked(configure, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-pulse")
    monkeypatch.setenv("SHOP_ACCESS", "opaque-value-81723")
    extra = 'env = { REGION = "eu", ACCESS = { env = "SHOP_ACCESS" } }'
    tools = get_tools(
        configure("[checks]\n" + format_server("get_env", "flood", "image", "fail", extra=extra))
    )
    environment = json.loads(call_tool(tools, "fake__get_env").text)
    inherited_names = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}
    assert {name: environment[name] for name in environment.keys() - inherited_names} == {
        "REGION": "eu",
        "ACCESS": "***",
    }
    flood = call_tool(tools, "fake__flood").text
    assert len(flood) <= MAX_OUTPUT_LENGTH and flood.endswith("…")
    assert call_tool(tools, "fake__image").text == "(image content is omitted)"
    assert call_tool(tools, "fake__fail") == ("fail ended", True)


def test_hung_call_fails_alone(configure):
    runtime = configure("[checks]\n" + format_server("hang", "slow", "echo", extra='timeout = "2s"'))
    tools = get_tools(runtime)
    with ThreadPoolExecutor() as executor:
        hung = executor.submit(call_tool, tools, "fake__hang")
        time.sleep(1.6)  # the next call is in progress when the first one times out
        assert call_tool(tools, "fake__slow") == ("slow ended", False)
    assert hung.result() == ("The MCP server fake failed: no result within 2 s", True)
    wait_until_stopped(runtime)
    assert call_tool(tools, "fake__echo", text="hello") == ("hello", False)


def test_death_fails_only_the_call_in_progress(configure):
    runtime = configure("[checks]\n" + format_server("die", "echo"))
    tools = get_tools(runtime)
    assert not call_tool(tools, "fake__echo", text="hello").failed
    result = call_tool(tools, "fake__die")
    assert result.failed and "fatal: out of memory" in result.text
    assert not call_tool(tools, "fake__echo", text="hello").failed

    psutil.Process(list_started_pids(runtime)[-1]).kill()
    wait_until_stopped(runtime)
    assert call_tool(tools, "fake__echo", text="hello") == ("hello", False)
    assert (runtime.home.path / "calls").read_text().split() == ["echo", "die", "echo", "echo"]


def test_server_that_never_starts_does_not_delay_diagnosis(configure, monkeypatch):
    runtime = configure("[checks]\n" + format_server("echo"))
    get_tools(runtime)
    monkeypatch.setattr(pool, "START_TIMEOUT", timedelta(seconds=2))
    monkeypatch.setattr(user_tools, "URGENT_MCP_DISCOVERY_WAIT", timedelta(seconds=0.1))
    runtime = configure(
        "[checks]\n" + format_server("echo") + format_server("echo", name="hung", arguments=["hang"])
    )

    def list_failures():
        with runtime.store.read_transaction() as db:
            return [event.text for event in events.find_events(db, types=["mcp.failed"])]

    assert list(get_tools(runtime, is_urgent=True)) == ["fake__echo"]
    assert not list_failures()
    wait_until(list_failures, 10)
    assert list_failures() == ["The MCP server hung offers 0 of its 1 tools: no response within 2 s"]
    assert list(get_tools(runtime)) == ["fake__echo"]
    assert len(list_started_pids(runtime)) == 2
    wait_until_stopped(runtime)


def test_failed_server_is_retried_after_a_minute(configure):
    runtime = configure('[checks]\n[mcp.late]\ncommand = "./late"\ntools = "echo"')
    assert not get_tools(runtime)
    script = runtime.home.path / "late"
    script.write_text(f"#!/bin/sh\nexec {sys.executable} -IS {mcp_server.__file__}\n")
    script.chmod(0o700)
    assert not get_tools(runtime)
    with time_machine.travel(get_utc_now() + timedelta(seconds=61)):
        assert list(get_tools(runtime)) == ["late__echo"]
    with runtime.store.read_transaction() as db:
        assert [event.type for event in events.find_events(db, about="late")] == [
            "mcp.failed",
            "mcp.recovered",
        ]


def test_doctor_names_each_cause(configure):
    port = find_free_port()
    runtime = configure(
        format_server("echo", "ecko", "invalid_schema")
        + format_server("echo", name="crashing", arguments=["crash"])
        + '[mcp.missing]\ncommand = "no-such-mcp-server"\ntools = "echo"\n'
        + f'[mcp.down]\nurl = "http://127.0.0.1:{port}/private-path"\ntools = "echo"\n'
    )
    results = list(diagnose_mcp_servers(runtime))
    assert results[0] == ("mcp fake", Status.OK, "offers fake__echo")
    expected_texts = ["no tool 'ecko'", "invalid_schema is not valid", "cannot open the repository"]
    expected_texts += ["no-such-mcp-server can't be run", f"127.0.0.1:{port}"]
    for (_, status, text), expected in zip(results[1:], expected_texts, strict=True):
        assert status is Status.ERROR and expected in text and "private-path" not in text


def test_http_server_is_called_with_headers(configure):
    with serve_site(configure) as site:
        token = (site.runtime.home.path / "mcp-token").read_text().strip()
        table = f'url = "{site.url}/mcp"\ntools = "get_status"\n'
        header = f'headers.Authorization = "Bearer {token}"\n'
        runtime = configure(f"[checks]\n[mcp.pulse]\n{table}{header}[mcp.anonymous]\n{table}")
        assert '"running":true' in call_tool(get_tools(runtime), "pulse__get_status").text
        assert "HTTP 401" in list(diagnose_mcp_servers(runtime))[1][2]


def test_peers_cannot_be_granted_mcp_tools(configure):
    runtime = configure("[checks]\n" + format_server("echo") + '[peers.far]\ntools = ["fake__echo"]')
    with pytest.raises(ConfigError, match=r"peers\.far\.tools"):
        runtime.resolved.validate_all(blocks=False)
    assert not user_tools.build_custom_tools(runtime)


def test_real_time_and_git_servers(configure, tmp_path):
    repository, scripts = tmp_path / "shop", Path(sys.executable).parent
    subprocess.run(["git", "init", "-q", repository], check=True)
    (repository / "pool.conf").write_text("size = 2\n")
    runtime = configure(f"""
        [checks]
        [mcp.time]
        command = "{scripts}/mcp-server-time"
        tools = "convert_time"
        timeout = "1m"
        [mcp.git]
        command = "{scripts}/mcp-server-git --repository {repository}"
        tools = ["git_status", "git_log"]
        timeout = "1m"
    """)
    tools = get_tools(runtime)
    assert list(tools) == ["time__convert_time", "git__git_status", "git__git_log"]
    assert "pool.conf" in call_tool(tools, "git__git_status", repo_path=str(repository)).text
    arguments = {"source_timezone": "UTC", "time": "10:00", "target_timezone": "Asia/Tokyo"}
    assert "T19:00:00+09:00" in call_tool(tools, "time__convert_time", **arguments).text


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ('[mcp.a]\ncommand = "x"', "mcp.a.tools: .*required"),
        ('[mcp.a]\ncommand = "x"\ntools = []', "exact name"),
        ('[mcp.a]\ncommand = "x"\ntools = "git_*"', "exact name"),
        ('[mcp.a]\ntools = "x"', "exactly one of the keys command and url"),
        ('[mcp.a]\nurl = "http://127.0.0.1/"\ntools = "x"\nenv.A = "1"', "env applies only with command"),
        ('[mcp."a b"]\ncommand = "x"\ntools = "x"', "a server name"),
        ('[mcp.a]\ncommand = "x"\ntools = "x"\n[tools.a__x]\ncommand = "y"', "tools.a__x already uses"),
        (f'[mcp.a]\ncommand = "x"\ntools = {list(map(str, range(65)))}', "the limit is 64"),
        ('[mcp_server]\nallow = ["action"]', "mcp_server.allow"),
    ],
)
def test_invalid_configuration_names_its_cause(configure, toml, expected):
    with pytest.raises(ConfigError, match=expected):
        configure(f"[checks]\n{toml}").resolved.validate_all(blocks=False)


@given(st.sampled_from(["a", "my-git_", "s" * 32]), st.sets(st.text("ab_./ é", min_size=1, max_size=128)))
def test_tool_names_are_valid_and_distinct(server_name, tool_names):
    names = {build_tool_name(server_name, name) for name in tool_names}
    assert len(names) == len(tool_names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert not names & (BUILT_IN_TOOL_NAMES | QUERY_TOOL_NAMES)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"type": "object"}]}, "top-level"),
        ({"properties": {"a b": {}}}, "has the parameter 'a b'"),
        ({"description": "x" * 20_000}, "is longer than"),
        (json.loads('{"items":' * 40 + "{}" + "}" * 40), "nested more than"),
    ],
)
def test_schema_that_an_llm_api_would_reject_is_not_offered(schema, expected):
    tools, [problem] = select_tools([McpToolDefinition(name="a", description="", input_schema=schema)], ["a"])
    assert not tools and expected in problem


def test_schema_reference_is_not_resolved_outside_the_schema(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    schema = {"type": "object", "properties": {"a": {"$ref": (tmp_path / "schema.json").as_uri()}}}
    assert call_tool({"tool": Tool("tool", "", schema, lambda a: "called")}, "tool", a=1).failed

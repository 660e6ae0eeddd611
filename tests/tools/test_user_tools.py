import asyncio
import subprocess
import sys
from datetime import date
from typing import Literal

import pytest
from heartbeat.heartbeat_harness import open_harness

from fakes.anthropic import build_tool_reply
from fakes.server import FakeServer, Response
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.brain.transcript import ToolRequest
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import Transition
from prefect_pulse.store import alerts
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.tasks.brain.check_tools import build_check_tools
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.brain.user_tools import list_tool_errors
from prefect_pulse.tasks.checks import get_check_class, list_check_types
from prefect_pulse.tasks.tools import BUILT_IN_TOOL_NAMES, UNRESERVED_INSPECTION_TOOLS, build_tool
from prefect_pulse.tasks.tools.tool import execute_tool


@pytest.fixture
def call_tool(home):
    def call_tool(table, **arguments):
        tool = build_tool("mine", table).to_tool("mine", home)
        return execute_tool({"mine": tool}, ToolRequest(id="1", name="mine", input=arguments))

    return call_tool


@pytest.mark.parametrize(
    ("name", "table", "expected_error"),
    [
        ("my tool", {"command": "ls"}, "a tool name must have"),
        ("größe", {"command": "ls"}, "a tool name must have"),
        ("check_history", {"command": "ls"}, "reserved for a built-in tool"),
        ("a", {}, "exactly one of the keys"),
        ("a", {"command": "ls", "url": "http://127.0.0.1"}, "exactly one of the keys"),
        ("a", {"command": "ls | wc"}, "a.command: '|' needs a shell"),
        ("a", {"command": "ls", "type": "http"}, "a.type: does not match the key command"),
        ("a", {"command": "ls", "timeout": "2m"}, "a.timeout: must be at most 1 minute"),
        ("a", {"command": "ls", "descripton": "x"}, "did you mean 'description'"),
        ("a", {"url": "127.0.0.1/news"}, "a.url: a URL starts with http"),
        ("a", {"url": "http://127.0.0.1", "method": "post"}, "a.method: unknown key"),
        ("a", {"function": "quote"}, "a.function: 'quote' does not name a function"),
    ],
)
def test_invalid_tool_error_names_key(name, table, expected_error):
    with pytest.raises(ConfigError) as error:
        build_tool(name, table)
    assert f"tools.{name}" in str(error.value) and expected_error in str(error.value)


def test_reserved_names_match_built_in_tools(configure):
    names = {tool.name for kind in list_check_types() if (tool := get_check_class(kind).inspection_tool)}
    names |= {tool.name for tool in build_check_tools(configure("[checks]"))}
    assert names == BUILT_IN_TOOL_NAMES | UNRESERVED_INSPECTION_TOOLS


def test_build_tool_does_not_import_prefect():
    tables = [{"command": "ls"}, {"url": "http://127.0.0.1"}, {"function": "a:b", "type": "Python"}]
    code = f"""
import sys
from prefect_pulse.tasks.tools import build_tool
print(len([build_tool("a", table) for table in {tables}]), "prefect" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 False\n"


def test_command_tool_returns_output_or_error_and_rejects_arguments(call_tool, home):
    secret = {"command": ["sh", "-c", "pwd; echo $MY_TOKEN"], "environment": {"MY_TOKEN": "tool-secret-1"}}
    assert call_tool(secret) == (f"{home.path}\n***", False)
    assert call_tool({"command": ["sh", "-c", "echo no >&2; exit 3"]}) == ("sh ended with exit 3.\nno", True)
    assert call_tool({"command": "sleep 30", "timeout": "0.5s"}).text.startswith(
        "sleep did not finish within"
    )
    assert "can't be run" in call_tool({"command": "./missing"}).text
    assert call_tool({"command": "touch ran"}, path="other").text.startswith("Invalid arguments")
    assert not (home.path / "ran").exists()


def test_url_tool_sends_credentials_and_truncates_output(call_tool):
    responses = {"/moved": Response("", 302, {"Location": "/news"}), "/gone": Response("Sorry", 503)}
    with FakeServer(lambda request: responses.get(request.path, Response("café " * 400_000))) as server:
        url = server.url.replace("//", "//me:tool-secret-2@")
        text, failed = call_tool({"url": f"{url}/moved", "headers": {"X-Key": "tool-secret-3"}})
        assert text.startswith("café café") and len(text) == 6000 and not failed
        last = server.requests[-1]
        assert (last.method, last.path, last.headers["X-Key"]) == ("GET", "/news", "tool-secret-3")
        assert last.headers["Authorization"].startswith("Basic ")
        assert call_tool({"url": f"{url}/gone"}) == (
            f"127.0.0.1:{server.port} answered with status 503.\nSorry",
            True,
        )
        assert call_tool({"url": url}, path="/other").failed and len(server.requests) == 3
    assert call_tool({"url": url}) == (f"127.0.0.1:{server.port}: connection refused", True)


def get_closes(symbol: Literal["BTC", "ETH"], since: date, days: int = 2, key: str = "tool-secret-4") -> dict:
    """Closing prices."""
    return {"symbol": symbol, "weekday": since.weekday(), "days": days, "api_key": key}


def test_function_tool_derives_schema_and_converts_arguments(call_tool, home):
    definition = build_tool("closes", {"function": get_closes}).to_tool("closes", home).definition
    schema = definition["input_schema"]
    assert (definition["description"], schema["required"]) == ("Closing prices.", ["symbol", "since"])
    assert schema["properties"]["symbol"]["enum"] == ["BTC", "ETH"] and "tool-secret" not in str(schema)
    result = call_tool({"function": get_closes}, symbol="BTC", since="2027-01-04")
    assert result.text.startswith('{"symbol": "BTC", "weekday": 0, "days": 2,') and not result.failed
    assert "tool-secret" not in result.text
    assert call_tool({"function": get_closes}, symbol="XRP", since="2027-01-04").text.startswith(
        "Invalid arguments"
    )
    assert call_tool({"function": get_closes}, symbol="BTC", since="soon").failed


def test_function_tool_handles_async_timeout_and_exit(call_tool):
    async def sleep_for(seconds: float) -> str:
        return await asyncio.sleep(seconds, "awake")

    assert call_tool({"function": sleep_for}, seconds=0) == ("awake", False)
    assert "within" in call_tool({"function": sleep_for, "timeout": "0.2s"}, seconds=30).text
    assert call_tool({"function": lambda: sys.exit(2)}) == ("The function raised SystemExit: 2", True)


def test_broken_tool_reports_error_without_affecting_others(configure):
    with open_harness(configure) as harness:
        module = "import socket\ndef a(x: socket.socket): ...\ndef b(x: int, /): ...\ndef c(x: int): return x"
        harness.write_file("odd_tools.py", module)
        tools = "".join(f'[tools.{name}]\nfunction = "odd_tools:{name}"\n' for name in "abcd")
        harness.configure_heartbeat(f"{tools}[heartbeat]")
        assert harness.run_heartbeat(build_tool_reply(("c", {"x": 7}), ("d", {}))) == "ok"
        assert harness.tool_results[0] == "7" and "odd_tools:d can't be loaded" in harness.tool_results[1]
        harness.configure_heartbeat(f'{tools}[heartbeat]\ngate = "c"')
        assert harness.run_heartbeat() == "error"
    expected = ["types that JSON can carry", "given by name", "give a default for x", "can't be loaded"]
    assert all(part in error for part, error in zip(expected, list_tool_errors(harness.runtime), strict=True))


def test_diagnosis_can_call_user_tools(configure):
    with open_harness(configure) as harness:
        harness.configure_heartbeat('[tools.pool]\ncommand = "echo DEGRADED"')
        fields = {
            "check": "nas",
            "summary": "It failed",
            "severity": "error",
            "transition": Transition.OPENED,
        }
        with harness.runtime.store.write_transaction() as db:
            alerts.add_alert(db, Alert(key="nas/1", raised_at=get_utc_now(), **fields))
            wake_id = diagnosis_requests.add_request(
                db, DiagnosisRequest(created_at=get_utc_now(), alert_ids=[alerts.list_pending(db)[0].id])
            )
        harness.model.queue_replies(build_tool_reply(("pool", {})), "The pool is degraded.")
        assert run_diagnosis(harness.runtime, wake_id).outcome == "answered"
    assert harness.tool_results == ["DEGRADED"]

import asyncio
import json
import os
import subprocess
import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from prefect_pulse.store import events
from prefect_pulse.store.notifications import outbox
from support.polling import find_free_port
from support.simulation import build_http_checks
from support.web_site import serve_site

READ_TOOLS = {"get_status", "explain", "list_incidents", "get_incident", "get_metric_history"}
READ_TOOLS |= {"list_changes", "list_events", "get_briefing", "list_notifications", "list_commitments"}


def read_token(site, name="mcp-token"):
    return (site.runtime.home.path / name).read_text().strip()


def run_client(site, use_client, mode="auto"):
    async def connect():
        headers = {"Authorization": f"Bearer {read_token(site)}"}
        async with (
            httpx2.AsyncClient(headers=headers, verify=False) as http_client,
            Client(streamable_http_client(f"{site.url}/mcp", http_client=http_client), mode=mode) as client,
        ):
            return await use_client(client)

    return asyncio.run(connect())


def call_tool(site, name, arguments, mode="auto"):
    result = run_client(site, lambda client: client.call_tool(name, arguments), mode)
    return result.content[0].text, result.is_error


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_server_is_read_only_by_default(configure, mode):
    with serve_site(configure, build_http_checks("shop")) as site:
        site.probe_until_confirmed(shop="error")
        tools = run_client(site, lambda client: client.list_tools(), mode).tools
        assert {tool.name for tool in tools} == READ_TOOLS
        assert all(tool.annotations.read_only_hint for tool in tools)
        text, is_error = call_tool(site, "get_incident", {"id": 1}, mode)
        assert not is_error and '"check":"shop","severity":"error","state":"open"' in text
        assert call_tool(site, "acknowledge_incident", {"name": "shop"}, mode) == (
            "There is no tool 'acknowledge_incident'.",
            True,
        )
        assert call_tool(site, "get_incident", {"id": "one"}, mode)[1]


def test_allowed_write_tools_are_attributed_to_mcp(configure):
    toml = build_http_checks("shop") + '[mcp_server]\nallow = ["Acknowledge", "snooze", "notify"]\n'
    with serve_site(configure, toml) as site:
        site.probe_until_confirmed(shop="error")
        tools = run_client(site, lambda client: client.list_tools()).tools
        write_tools = {tool.name for tool in tools if not tool.annotations.read_only_hint}
        assert write_tools == {"acknowledge_incident", "snooze_incident", "send_notification"}
        assert not call_tool(site, "acknowledge_incident", {"name": "1", "note": "restarting"})[1]
        assert not call_tool(site, "snooze_incident", {"name": "shop", "duration": "2h"})[1]
        assert "must be at most" in call_tool(site, "snooze_incident", {"name": "shop", "duration": "8d"})[0]
        assert call_tool(site, "send_notification", {"text": "Fixed"}) == ("Queued for terminal.", False)
        with site.runtime.store.read_transaction() as db:
            recorded = [event for event in events.find_events(db) if event.data.get("by") == "MCP"]
            assert outbox.list_pending(db)[-1].message.title == "Fixed"
        assert [event.type for event in recorded] == [
            "incident.acknowledged",
            "incident.snoozed",
            "notice.queued",
        ]


def test_endpoint_requires_its_token_and_own_origin(configure):
    with serve_site(configure) as site:
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        authorized = {
            "Authorization": f"Bearer {read_token(site)}",
            "Accept": "application/json, text/event-stream",
        }

        def post_request(headers, content=body):
            return site.anonymous_client.post("/mcp", json=content, headers=headers).status_code

        assert post_request({}) == 401
        assert post_request({"Authorization": f"Bearer {read_token(site, 'notify-token')}"}) == 401
        assert site.client.post("/mcp", json=body).status_code == 401
        assert post_request(authorized) == post_request(authorized | {"Origin": site.url}) == 200
        assert post_request(authorized | {"Origin": "http://other.example", "Host": "other.example"}) == 403
        assert post_request(authorized | {"Origin": "null"}) == 403
        assert post_request(authorized, body | {"params": {"cursor": "x" * 70_000}}) == 413
        assert site.anonymous_client.get("/mcp", headers=authorized).status_code == 405


def test_endpoint_can_be_disabled(configure):
    with serve_site(configure, "[checks]\n[mcp_server]\nhttp = false") as site:
        response = site.anonymous_client.post("/mcp", headers={"Authorization": f"Bearer {read_token(site)}"})
        assert response.status_code == 404 and "http = false" in response.text


def test_stdio_server_follows_configuration_and_keeps_stdout_clean(configure, tmp_path):
    toml = 'python = "custom.py"\n[checks]\n'
    home = configure(f'{toml}[mcp_server]\nallow = "notify"').home
    (home.path / "custom.py").write_text("print('loading')\nCUSTOM_PULSE_CHECKS = {}")
    command = f'"{sys.executable}" -m prefect_pulse mcp | tee "{tmp_path}/stdout"'
    environment = {name: value for name, value in os.environ.items() if name.startswith(("PULSE", "PYTHON"))}

    async def use_server():
        parameters = StdioServerParameters(command="sh", args=["-c", command], env=environment, cwd=home.path)
        async with Client(parameters, cache=None) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {
                *READ_TOOLS,
                "send_notification",
            }
            assert "Pulse is not running" in (await client.call_tool("get_status")).content[0].text
            home.config.write_text(toml)
            assert (await client.call_tool("send_notification", {"text": "Hello"})).is_error

    asyncio.run(use_server())
    lines = (tmp_path / "stdout").read_text().splitlines()
    assert len(lines) >= 4 and all(json.loads(line)["jsonrpc"] == "2.0" for line in lines)


def test_sdk_is_not_imported_unless_used(configure):
    script = """
import sys
from prefect_pulse.cli.common import open_runtime
from prefect_pulse.deployments.services.web import WebService
from prefect_pulse.tasks.brain.check_tools import build_all_tools
runtime = open_runtime()
runtime.resolved.validate_all(blocks=False)
build_all_tools(runtime)
WebService(runtime).start()
assert not {"mcp", "prefect_pulse.tasks.mcp", "prefect_pulse.tasks.mcp_server"} & sys.modules.keys()
"""
    home = configure(f"[checks]\n[web]\nport = {find_free_port()}").home
    subprocess.run([sys.executable, "-c", script], check=True, cwd=home.path)


def test_stdio_server_starts_without_prefect(configure):
    home = configure('[checks.app]\ntype = "log"\npath = "app.log"').home
    script = "import sys; from prefect_pulse.cli.mcp import mcp; mcp(); assert 'prefect' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=home.path, input=b"")

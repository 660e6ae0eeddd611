"""Time each MCP read tool with the SDK's client, with 1,000 checks and a year of history.

It measures a real `pulse mcp` on stdio and a real `pulse web` over HTTP. The database takes about 2.5 GB in
the temporary directory.
"""

import asyncio
import json
import os
import sys
import time
from contextlib import asynccontextmanager, closing
from statistics import median

import httpx2
import psutil
from benchmark_harness import create_temporary_home, find_free_port
from history_generator import INCIDENT_COUNT, LOG, build_check_states, generate_history
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from status_page import CHECK_COUNT, serve_web, write_config

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.common.token_files import ensure_token
from prefect_pulse.store import Store
from prefect_pulse.store.checks import states
from prefect_pulse.utils.pid_lock import acquire_home_lock
from prefect_pulse.web.logins import MCP_TOKEN_FILE

CALL_COUNT, LOG_LINE_COUNT, TARGET_MS = 10, 100_000, 200
CALLS = [
    ("get_status", {}),
    ("get_status", {"check": "c1"}),
    ("list_incidents", {}),
    ("list_incidents", {"open_only": True}),
    ("list_incidents", {"since": "12h"}),
    ("get_incident", {"id": INCIDENT_COUNT}),
    ("get_metric_history", {"check": "c1"}),
    ("get_metric_history", {"check": "c1", "since": "365d"}),
    ("list_events", {}),
    ("list_events", {"since": "300d"}),
    ("list_events", {"type": "alert", "since": "300d"}),
    ("list_events", {"until": "300d"}),
    ("list_events", {"check": "c1"}),
    ("list_changes", {}),
    ("list_notifications", {}),
    ("list_notifications", {"text": "no such text"}),
    ("list_commitments", {}),
    ("search_logs", {"check": LOG}),
    ("search_logs", {"check": LOG, "text": "job 7 "}),
    ("explain", {"name": "c1"}),
    ("get_briefing", {}),
]


async def measure_calls(title, transport, get_server, store):
    """Print the first call's wall time, the median wall time and the mean server CPU time, in ms."""
    started_at = time.perf_counter()
    async with Client(transport) as client:
        await client.list_tools()
        server = get_server()
        print(f"\n{title}: connected in {time.perf_counter() - started_at:.1f} s; target {TARGET_MS} ms")
        print(f"{'Call (times in ms)':<60}{'First':>8}{'Median':>8}{'CPU':>8}")
        for name, arguments in CALLS:
            with store.write_transaction() as db:
                states.save_states(db, build_check_states(CHECK_COUNT, get_utc_now()))
            times_ms, cpu_before_s = [], sum(server.cpu_times()[:2])
            for _ in range(CALL_COUNT):
                started_at = time.perf_counter()
                result = await client.call_tool(name, arguments)
                times_ms.append(1000 * (time.perf_counter() - started_at))
                assert not result.is_error, result.content[0].text
            cpu_ms = 1000 * (sum(server.cpu_times()[:2]) - cpu_before_s) / CALL_COUNT
            label = f"{name} {json.dumps(arguments)}"
            print(f"{label:<60}{times_ms[0]:8.0f}{median(times_ms):8.0f}{cpu_ms:8.0f}", flush=True)
        print(f"Resident memory: {server.memory_info().rss / 1e6:.0f} MB")


def build_stdio_transport(home):
    environment = os.environ | {"PULSE_HOME": str(home.path)}
    return StdioServerParameters(command=sys.executable, args=["-m", "prefect_pulse", "mcp"], env=environment)


@asynccontextmanager
async def open_http_transport(home, port):
    headers = {"Authorization": f"Bearer {ensure_token(home, MCP_TOKEN_FILE)}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http_client,
        streamable_http_client(f"http://127.0.0.1:{port}/mcp", http_client=http_client) as streams,
    ):
        yield streams


async def measure_transports(home, store):
    port = find_free_port()
    write_config(home, port)
    with home.config.open("a") as file:
        file.write(f'[checks.{LOG}]\ntype = "log"\npath = "app.log"\n')
    lines = (f"2027-01-04 10:00:00 INFO job {index} finished\n" for index in range(LOG_LINE_COUNT))
    (home.path / "app.log").write_text("".join(lines))
    await measure_calls("stdio", build_stdio_transport(home), lambda: psutil.Process().children()[0], store)
    with serve_web(home, port) as server:
        await measure_calls("HTTP", open_http_transport(home, port), lambda: server, store)


def measure_home(home):
    # With the lock and current states, the tools respond as for a running Pulse. No check is probed.
    lock = acquire_home_lock(home)
    try:
        with closing(Store.open_and_migrate(home)) as store:
            asyncio.run(measure_transports(home, store))
    finally:
        lock.release_lock()


if __name__ == "__main__":
    with create_temporary_home() as temporary_home:
        generate_history(temporary_home, CHECK_COUNT)
        measure_home(temporary_home)

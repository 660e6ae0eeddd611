"""Time the pages of a real `pulse web` over HTTP, with 1,000 checks and a year of history.

The database takes about 2.5 GB in the temporary directory.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from statistics import median

import httpx
import psutil
from benchmark_harness import create_temporary_home, find_free_port, wait_until
from history_generator import INCIDENT_COUNT, build_check_states, generate_history

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import Store
from prefect_pulse.store.checks import states
from prefect_pulse.utils.pid_lock import acquire_home_lock
from prefect_pulse.web.logins import load_logins
from prefect_pulse.web.pages import RANGES

CHECK_COUNT, SERVICE_COUNT, REQUEST_COUNT = 1000, 50, 20
OVERVIEW_TARGET_MS, CHART_TARGET_MS = 300, 100
TARGETS_MS = {
    "/": OVERVIEW_TARGET_MS,
    "/?q=service7": OVERVIEW_TARGET_MS,
    **{f"/checks/c1?range={label}": CHART_TARGET_MS for label in RANGES},
    "/incidents": None,
    f"/incidents/{INCIDENT_COUNT}": None,
}


def write_config(home, port):
    checks = "".join(
        f'[checks.c{index}]\ntype = "http"\nurl = "http://127.0.0.1:{port}/login"\n'
        f'service = "service{index % SERVICE_COUNT}"\n'
        for index in range(CHECK_COUNT)
    )
    home.config.write_text(f"[web]\nport = {port}\n{checks}")


@contextmanager
def serve_web(home, port):
    """Run `pulse web`, and yield its process once it listens on `port`."""

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    command = [sys.executable, "-m", "prefect_pulse", "web"]
    environment = os.environ | {"PULSE_HOME": str(home.path)}
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening, 120)
            yield server
        finally:
            server.terminate()


def measure_page(client, server, path):
    """Return the first request's wall time, the median wall time and the mean server CPU time, in ms."""

    def time_request():
        started_at = time.perf_counter()
        response = client.get(path).raise_for_status()
        elapsed_ms = 1000 * (time.perf_counter() - started_at)
        assert 'class="line" d="M' in response.text or "/incidents" in path, f"{path} has no chart"
        return elapsed_ms

    first_ms, cpu_before_s = time_request(), sum(server.cpu_times()[:2])
    median_ms = median(time_request() for _ in range(REQUEST_COUNT))
    return first_ms, median_ms, 1000 * (sum(server.cpu_times()[:2]) - cpu_before_s) / REQUEST_COUNT


def measure_pages(home):
    port = find_free_port()
    write_config(home, port)
    with ExitStack() as stack:
        # With the lock and current states, the pages render as for a running Pulse. No check is probed.
        stack.callback(acquire_home_lock(home).release_lock)
        store = stack.enter_context(closing(Store.open_and_migrate(home)))
        login = next(iter(load_logins(home).items()))
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=login, timeout=60, trust_env=False)
        )
        server = stack.enter_context(serve_web(home, port))
        print(f"{'Page (times in ms)':<24}{'First':>8}{'Median':>8}{'CPU':>8}{'Target':>8}")
        for path, target_ms in TARGETS_MS.items():
            with store.write_transaction() as db:
                states.save_states(db, build_check_states(CHECK_COUNT, get_utc_now()))
            figures = "".join(f"{value:8.0f}" for value in measure_page(client, server, path))
            print(f"{path:<24}{figures}{target_ms or '':>8}", flush=True)


if __name__ == "__main__":
    with create_temporary_home() as temporary_home:
        generate_history(temporary_home, CHECK_COUNT)
        measure_pages(temporary_home)

"""An external server's outage, a temporary server, and Pulse inside a program that uses Prefect."""

import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from fakes.anthropic import DIAGNOSIS, FakeAnthropic
from fakes.server import FakeServer
from prefect_pulse.deployments.runner.run_once import RUN_LOCK_FILE
from prefect_pulse.deployments.server import supervisor
from prefect_pulse.deployments.server.main import LOCK_FILE
from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.models.common.home import Home
from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.utils.pid_lock import PidLock
from support.database_templates import ensure_prefect_database
from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess

PROGRAM = """
import threading
from prefect import flow, task
from prefect.settings import PREFECT_API_URL

@flow
def host_flow():
    task(lambda: None, name="host-task")()

host_flow()

import os
host_url = os.environ.pop("PREFECT_API_URL")

from prefect_pulse.deployments.local.daemon import PulseDaemon
from prefect_pulse.models.common.home import Home
from prefect_pulse.tasks.orchestration.client import open_client, use_endpoint
from prefect_pulse.tasks.runtime.context import Runtime
import time

daemon = PulseDaemon(Runtime(Home.from_environment()))

def run_pulse():
    daemon.start()
    while not daemon.is_ready():
        time.sleep(0.2)
    with use_endpoint(daemon.endpoint), open_client() as client:
        flow(lambda: task(lambda: None, name="pulse-task")(), name="pulse-flow")()
        while not (runs := client.read_task_runs()):
            time.sleep(0.2)
    print(*(run.name for run in runs))
    daemon.stop()

thread = threading.Thread(target=run_pulse)
thread.start()
thread.join()
assert PREFECT_API_URL.value() == host_url
"""


class ExternalServer:
    """A real Prefect server outside the home under test."""

    def __init__(self, home):
        self.home, self.endpoint = home, Endpoint.from_local_port(home, find_free_port())
        self.server = ServerSupervisor(home, self.endpoint)

    def start(self):
        if self.server.has_exited:
            self.server.start()
        wait_until(self.server.is_healthy, 180)
        return self


@pytest.fixture(scope="module")
def external_server(tmp_path_factory):
    external = ExternalServer(Home(tmp_path_factory.mktemp("external")))
    # Ctrl-C during the first start may leave these files.
    external.home.prefect.mkdir()
    (external.home.prefect / "first-start").touch()
    (external.home.prefect / "prefect.db").write_text("incomplete")
    external.start()
    wait_until(lambda: not (external.home.prefect / "first-start").exists())
    yield external
    external.server.stop()


@pytest.fixture
def migrated_home(home):
    ensure_prefect_database(home)
    return home


def test_run_without_up_starts_temporary_server_and_sends_diagnosis(migrated_home, pulse, monkeypatch):
    with FakeAnthropic() as llm:
        monkeypatch.setenv("ANTHROPIC_API_KEY", llm.key)
        migrated_home.config.write_text(
            f'[server]\nport = {find_free_port()}\n[brain]\nbase_url = "{llm.url}"\n'
            '[checks.backup]\ntype = "file"\npath = "missing"\nevery = "1s"'
        )
        result = pulse("run", "pulse", timeout=200)
    assert result.returncode == 0, result.stderr
    assert DIAGNOSIS.splitlines()[0] in result.stdout
    assert "pulse: Completed. 1 check: 1 error." in result.stdout
    assert result.stderr == "Starting Prefect for this run…\n"
    assert PidLock(migrated_home.prefect / LOCK_FILE).get_holder_pid() is None


def test_run_waits_for_concurrent_run_before_starting_server(migrated_home, pulse):
    migrated_home.config.write_text(f"[checks]\n[server]\nport = {find_free_port()}")
    run_lock = PidLock(migrated_home.path / RUN_LOCK_FILE)
    assert run_lock.acquire_lock(timeout_s=0)
    assert "no parameter 'unknown'" in pulse("run", "upkeep", "-p", "unknown=1", timeout=50).stderr
    command = [sys.executable, "-m", "prefect_pulse", "run", "upkeep", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "Waiting for another `pulse run` to finish…\n"
        assert PidLock(migrated_home.prefect / LOCK_FILE).get_holder_pid() is None
        run_lock.release_lock()
        result = json.loads(process.communicate(timeout=200)[0])
    assert result["state"] == "Completed"
    assert result["run_id"]


def test_host_program_keeps_its_prefect_settings(migrated_home, external_server):
    migrated_home.config.write_text(f"[checks]\n[server]\nport = {find_free_port()}")
    endpoint = external_server.start().endpoint
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | endpoint.environment,
        cwd=migrated_home.path,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("pulse-task"), result.stderr
    assert "'host-flow'" in result.stderr
    assert "'pulse-flow'" not in result.stderr
    flows = httpx.post(f"{endpoint.url}/flows/filter", json={}, auth=tuple(endpoint.auth.split(":")))
    assert [flow["name"] for flow in flows.json()] == ["host-flow"]


def test_alerts_and_pauses_work_during_external_server_outage(home, external_server, monkeypatch):
    external_server.start()
    with FakeServer() as site:
        toml = f'[checks.site]\ntype = "http"\nurl = "{site.url}"\nevery = "1s"'
        with PulseProcess(home, toml, external_server.endpoint.environment) as up:
            assert up.server is None

            # The server hangs until its supervisor kills it.
            monkeypatch.setattr(supervisor, "UNRESPONSIVE_TIMEOUT_S", 1)
            assert external_server.server.supervise_process(is_known_healthy=True) == ""
            hung = psutil.Process(PidLock(external_server.home.prefect / LOCK_FILE).get_holder_pid())
            hung.send_signal(signal.SIGSTOP)
            assert (
                wait_until(lambda: external_server.server.supervise_process(is_known_healthy=False)) == "hung"
            )
            assert not hung.is_running()

            site.stop()
            up.wait_for_output("site is")
            up.wait_for_output("Checks and alerts continue")
            assert up.run_command("pause", "respond").returncode == 0

            external_server.start()
            up.wait_for_output("Prefect is ready", min_count=2)
            assert up.get_deployment("respond")["paused"]

            assert up.stop(signal.SIGTERM) == 0
            assert "Traceback" not in up.output
            assert up.list_runs("pulse", "RUNNING") == []
            assert json.loads(up.run_command("resume", "respond", "--json").stdout)["changed"]
            assert not up.get_deployment("respond")["paused"]

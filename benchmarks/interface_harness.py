"""A Pulse home with every feature enabled, and the stopwatch that times operations on it."""

import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from benchmark_harness import find_free_port, format_http_checks
from history_generator import (
    AGENT,
    COLLECTOR,
    FAILURE_MESSAGE,
    LOG,
    LOG_PATTERN,
    MODULE,
    NOW,
    PEER,
    SIGNAL,
    build_check_states,
)

from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import Incident
from prefect_pulse.store import Store, incidents, logs
from prefect_pulse.store.checks import states
from prefect_pulse.store.signals import queue
from support.database_templates import ensure_prefect_database

PULSE = str(Path(sys.executable).with_name("pulse"))
TOKEN = "a-token-for-the-benchmark"
TASK, JOB, ACTION = "report", "backup", "restart"
NON_HTTP_CHECK_COUNT = 2
REQUEST_COUNT = 21
"""A request takes milliseconds, so it is repeated more often than a command."""


class Stopwatch:
    """Records the median, in seconds, of each row whose label matches `pattern`.

    Repetition stops once a row has used `time_budget_s`.
    """

    def __init__(self, runs, time_budget_s, pattern=""):
        self.runs, self.time_budget_s, self.pattern, self.rows = runs, time_budget_s, pattern, {}

    def is_selected(self, label):
        return bool(re.search(self.pattern, label))

    def measure_call(self, label, call, *, before=None, after=None, runs=None):
        """Time `call`, which must raise on failure. `before()` and `after(result)` are not timed.

        If `label` is not selected, `call` still runs once, because a later row may depend on its effect.
        """
        durations, cpu_times = [], []
        runs = (runs or self.runs) if self.is_selected(label) else 1
        while len(durations) < runs and sum(durations) < self.time_budget_s:
            if before:
                before()
            start_cpu_s = _get_descendant_cpu_s()
            elapsed_s, result = _measure_duration(call)
            durations.append(elapsed_s)
            cpu_times.append(_get_descendant_cpu_s() - start_cpu_s)
            if after:
                after(result)
        self.record_row(label, durations, statistics.mean(cpu_times))
        return result

    def measure_if_selected(self, label, call, **options):
        if self.is_selected(label):
            self.measure_call(label, call, **options)

    def measure_alternating(self, calls):
        """Time `calls` in rotation, for calls that enable each other, such as `start` and `stop`."""
        if not any(map(self.is_selected, calls)):
            return
        durations = {label: [] for label in calls}
        for _ in range(self.runs):
            for label, call in calls.items():
                durations[label].append(_measure_duration(call)[0])
            if max(map(sum, durations.values())) >= self.time_budget_s:
                break
        for label, samples in durations.items():
            self.record_row(label, samples)

    def record_row(self, label, durations, cpu_s=None):
        if self.is_selected(label):
            self.rows[label] = statistics.median(durations)
            cpu_text = "" if cpu_s is None else f"{cpu_s:.3f} s of CPU"
            print(f"{self.rows[label]:9.4f} s {cpu_text:>16}  {label}", file=sys.stderr)


def _measure_duration(call):
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def _get_descendant_cpu_s():
    """Return the CPU time of the finished commands and the running servers."""
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            cpu_s += sum(child.cpu_times()[:2])
    return cpu_s


class PulseInstance:
    def __init__(self, directory, check_count, web_server, llm, slack):
        self.home, self.peer_home = Home(directory / "home"), Home(directory / "peer")
        self.port, self.web_port, self.webhook_port, self.hub_port, self.api_port = (
            find_free_port() for _ in range(5)
        )
        self.http_check_count = check_count - NON_HTTP_CHECK_COUNT
        for home in (self.home, self.peer_home):
            home.create_directory()
        checks = format_http_checks(web_server.url, self.http_check_count)
        self.home.config.write_text(f'timezone = "UTC"\n{checks}{self._format_feature_config(llm, slack)}')
        (self.home.path / "app.log").write_text("INFO job 6 done\nERROR job 7 failed\n" * 500)
        (self.home.path / "heartbeat.md").write_text("Is anything failing?")
        (self.home.path / "transcripts").mkdir()
        peer_port = find_free_port()
        _write_registry(self.home, AGENT, self.hub_port, self.api_port, PEER, peer_port)
        _write_registry(self.peer_home, PEER, peer_port, find_free_port(), AGENT, self.hub_port)

    def _format_feature_config(self, llm, slack):
        return f"""
[checks.{LOG}]
type = "log"
path = "app.log"
[checks.{JOB}]
type = "ping"
every = "1d"
token = "{TOKEN}"
[actions.{ACTION}]
command = ["true"]
checks = ["c0"]
[mcp_server]
allow = ["acknowledge", "snooze", "notify"]
[web]
port = {self.web_port}
[brain]
base_url = "{llm.url}"
api_key = "{llm.key}"
monthly_budget_usd = 100
{slack.to_toml()}
[intake]
port = {self.webhook_port}
[heartbeat]
every = "3650d"
[tasks.{TASK}]
cron = "0 0 29 2 *"
prompt = "How are things?"
[modules.{MODULE}]
locations = ["ci/*"]
keywords = ["failed"]
[collectors.{COLLECTOR}]
type = "command"
command = ["echo", "Answer the ticket"]
[curate]
transcripts = "transcripts"
[server]
port = {self.port}
"""

    def add_targets(self):
        """Store current readings, an open incident of c0, a log pattern and a signal. Return the incident."""
        self.refresh_states()
        with closing(Store.open_and_migrate(self.home)) as store, store.write_transaction() as db:
            logs.save_patterns(db, LOG, [LOG_PATTERN])
            queue.add_signals(db, [(SIGNAL, [MODULE])], NOW)
            fields = {"severity": "error", "message": FAILURE_MESSAGE, "cause": "503"}
            incident = Incident(check="c0", opened_at=get_utc_now(), notified_at=get_utc_now(), **fields)
            open_incident = next((item for item in incidents.list_open(db) if item.check == "c0"), None)
            return open_incident or incidents.save_incident(db, incident)

    def refresh_states(self):
        with closing(Store.open_and_migrate(self.home)) as store, store.write_transaction() as db:
            states.save_states(db, build_check_states(self.http_check_count, get_utc_now()))

    def install_prefect_database(self):
        """Copy a migrated database, so that no row includes Prefect's migrations."""
        if not (self.home.prefect / "prefect.db").exists():
            shutil.rmtree(self.home.prefect, ignore_errors=True)  # importing Prefect creates the directory
            ensure_prefect_database(self.home)

    def run_process(self, *command, **env):
        """Run `command` and return its stdout. Exit the benchmark if it fails."""
        env = os.environ | {"PULSE_HOME": str(self.home.path)} | env
        result = subprocess.run(command, env=env, cwd=self.home.path, capture_output=True)
        if result.returncode:
            output = (result.stdout[-2000:] + result.stderr).decode()
            raise SystemExit(f"{' '.join(command)} exited with {result.returncode}:\n{output}")
        return result.stdout

    def run_pulse(self, line, **env):
        return self.run_process(PULSE, *line.split(), **env)

    @contextmanager
    def run_hubs(self):
        """Run this instance's hub and its peer's hub."""
        with _run_hub(self.peer_home), _run_hub(self.home):
            yield


def start_hub(home):
    env = os.environ | {"PULSE_HOME": str(home.path)}
    with (home.path / "hub-errors").open("w") as error_file:
        hub = subprocess.Popen([PULSE, "hub"], env=env, stdout=subprocess.PIPE, stderr=error_file)
    if not any(b"API" in line for line in hub.stdout):
        raise SystemExit(f"pulse hub exited with {hub.wait()}:\n{Path(error_file.name).read_text()}")
    return hub


def stop_hub(hub):
    hub.send_signal(signal.SIGINT)
    hub.communicate()


@contextmanager
def _run_hub(home):
    hub = start_hub(home)
    try:
        yield
    finally:
        stop_hub(hub)


def _write_registry(home, agent, port, api_port, peer, peer_port):
    # Without `hookUrl`, a message for a disconnected peer would go to whatever listens on the gateway's port.
    address = {"ip": "127.0.0.1", "port": peer_port, "hookUrl": f"http://127.0.0.1:{peer_port}"}
    registry = {"agent": agent, "port": port, "apiPort": api_port, "apiToken": TOKEN}
    registry["peers"] = {peer: address | {"token": TOKEN}}
    home.ensure_private_file("agent-registry.json").write_text(json.dumps(registry))

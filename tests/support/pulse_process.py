"""The real `pulse up`, as a child process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from prefect_pulse.tasks.orchestration.environment import Endpoint
from support.database_templates import ensure_prefect_database
from support.polling import find_free_port, wait_until


class PulseProcess:
    """Use it in `with`. It can be stopped or killed, and then started again in the same home.

    `toml` is written to pulse.toml, followed by `[web]` and `[server]` tables with free ports.
    """

    def __init__(self, home, toml=None, env=None):
        self.home, self.port, self.web_port = home, find_free_port(), find_free_port()
        self.env = os.environ | {"PULSE_HOME": str(home.path), "COLUMNS": "200"} | (env or {})
        self.process = None
        self._children = []
        self._directory = tempfile.TemporaryDirectory(prefix="pulse-output-")
        self._log = Path(self._directory.name) / "output"
        self._log.touch()
        self._output_offset = 0
        home.create_directory()
        if "PREFECT_API_URL" not in self.env:
            ensure_prefect_database(home)
        if toml is None and home.config.exists():
            toml = home.config.read_text()
        if port_match := re.search(r"^\[server\]\s+port = (\d+)", toml or "", re.MULTILINE):
            self.port = int(port_match[1])
            home.config.write_text(toml)
        else:
            self.write_config(toml or "[checks]")

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def write_config(self, toml):
        web = "" if "[web]" in toml else f"[web]\nport = {self.web_port}\n\n"
        self.home.config.write_text(f"{toml}\n\n{web}[server]\nport = {self.port}\n")

    def start(self, *, wait=True):
        """Return once Prefect is ready or, with `wait=False`, once the checks run."""
        self._output_offset = len(self.output)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "prefect_pulse", "up"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.home.path,
                env=self.env,
            )
        self.wait_for_output("Prefect is ready" if wait else "Watching", timeout=180)
        return self

    @property
    def output(self):
        """The combined output of every start."""
        return self._log.read_text(errors="replace")

    def wait_for_output(self, text, timeout=60, min_count=1):
        """Wait until the current process has printed `text` at least `min_count` times."""

        def is_printed():
            is_alive = self.process.poll() is None
            is_present = self.output[self._output_offset :].count(text) >= min_count
            assert is_present or is_alive, f"pulse up exited with {self.process.returncode}:\n{self.output}"
            return is_present

        try:
            wait_until(is_printed, timeout, repr(text))
        except AssertionError as error:
            error.add_note(self.output)
            raise

    @property
    def api_url(self):
        return self.env.get("PREFECT_API_URL") or Endpoint.from_local_port(self.home, self.port).url

    @property
    def auth(self):
        """`user:password`."""
        return self.env.get("PREFECT_API_AUTH_STRING") or Endpoint.from_local_port(self.home, self.port).auth

    def call_api(self, method, path, body=None):
        """Send a request to Prefect's REST API, and return the response's JSON."""
        with httpx.Client(auth=tuple(self.auth.split(":", 1)), timeout=60, verify=False) as client:

            def send_request():
                # On SQLite, Prefect responds 503 to concurrent writes, and its own clients retry.
                response = client.request(method, self.api_url + path, json=body)
                return response.status_code != 503 and response

            response = wait_until(send_request, description=f"{method} {path} to stop answering 503")
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get_deployment(self, name):
        return self.call_api("GET", f"/deployments/name/{name}/{name}")

    def list_runs(self, name, *states):
        """Return the deployment's runs, oldest first. `states` are state types, such as RUNNING."""
        run_filter = {"state": {"type": {"any_": list(states)}}} if states else {}
        query = {
            "deployments": {"name": {"any_": [name]}},
            "flow_runs": run_filter,
            "sort": "EXPECTED_START_TIME_ASC",
        }
        return self.call_api("POST", "/flow_runs/filter", query)

    def run_command(self, *arguments):
        """Run another `pulse` command in the same home and environment."""
        return subprocess.run(
            [sys.executable, "-m", "prefect_pulse", *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=180,
            cwd=self.home.path,
            env=self.env,
        )

    def list_events(self, *types):
        result = self.run_command("events", "--json", *(f"--type={event_type}" for event_type in types))
        return [json.loads(line) for line in result.stdout.splitlines()]

    @property
    def server(self):
        """The process of the local Prefect server."""
        children = psutil.Process(self.process.pid).children()
        return next((child for child in children if _is_server(child)), None)

    def stop(self, signal_number=signal.SIGINT):
        """Send the signal, and return the exit code."""
        self._children += psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def kill_process(self):
        """Send SIGKILL to Pulse, but not to its children."""
        self.stop(signal.SIGKILL)

    def list_orphans(self):
        """Return the child processes that are still running after Pulse stopped."""
        return [child for child in self._children if _is_running(child)]

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill_process()
        for child in self.list_orphans():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._directory.cleanup()


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _is_server(process):
    try:
        return process.cwd().endswith("/prefect")  # a forked server has its parent's command line
    except psutil.NoSuchProcess:
        return False

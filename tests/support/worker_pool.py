"""A real Prefect server with real process workers, each with a home of its own."""

import contextlib
import os
import subprocess
import sys

import httpx
import psutil

from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.models.common.home import Home
from prefect_pulse.store import Store
from prefect_pulse.tasks.orchestration.environment import Endpoint
from support.database_templates import ensure_prefect_database
from support.polling import find_free_port, wait_until


class WorkerPool:
    """A context manager that runs the server, and kills the workers on exit."""

    def __init__(self, directory, database_url):
        self.directory, self.workers = directory, {}
        home = Home(directory / "server")
        ensure_prefect_database(home)
        endpoint = Endpoint.from_local_port(home, find_free_port())
        self.server = ServerSupervisor(home, endpoint)
        self.store = Store.open_and_migrate(Home(directory), database_url)
        self.http = httpx.Client(base_url=endpoint.url, auth=tuple(endpoint.auth.split(":")), timeout=60)
        self.env = os.environ | endpoint.environment | {"PULSE_DATABASE_URL": database_url, "COLUMNS": "200"}

    def __enter__(self):
        self.server.start()
        wait_until(self.server.is_healthy, 180)
        return self

    def __exit__(self, *_):
        for host in list(self.workers):
            self.kill_worker(host)
        self.server.stop(0)
        self.http.close()
        self.store.close()

    @property
    def output(self):
        return "\n".join(f"{log.name}:\n{log.read_text()}" for log in self.directory.glob("*.log"))

    def ensure_home(self, name):
        (path := self.directory / name).mkdir(exist_ok=True)
        return path

    def run_module(self, home, module, *arguments, cwd=None, **env):
        command = [sys.executable, "-m", module, *arguments]
        env = self.env | {"PULSE_HOME": str(self.ensure_home(home))} | env
        result = subprocess.run(command, env=env, cwd=cwd or self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_worker(self, host, *wrapper, **env):
        worker = [sys.executable, "-m", "prefect", "worker", "start", "-p", "pulse"]
        env = self.env | {"PULSE_HOME": str(self.ensure_home(host)), "PULSE_HOST": host} | env
        with (self.directory / f"{host}.log").open("a") as log:
            command = [*wrapper, *worker, "-q", host, "-q", "default"]
            self.workers[host] = subprocess.Popen(
                command, env=env, cwd=self.ensure_home(host), stdout=log, stderr=log
            )

    def kill_worker(self, host):
        worker = self.workers.pop(host)
        for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        worker.wait()

    def post_json(self, path, body=None):
        response = wait_until(
            lambda: (attempt := self.http.post(path, json=body or {})).status_code != 503 and attempt
        )
        return response.raise_for_status().json()

    def list_deployments(self):
        return {deployment["name"]: deployment for deployment in self.post_json("/deployments/filter")}

    def list_runs(self, deployment, state):
        query = {"deployments": {"name": {"any_": [deployment]}}}
        return self.post_json(
            "/flow_runs/filter", query | {"flow_runs": {"state": {"type": {"any_": [state]}}}}
        )

    def read_store(self, function, *arguments, **options):
        with self.store.read_transaction() as db:
            return function(db, *arguments, **options)

"""The deployments that the fault benchmark runs, with methods to kill and restart their processes."""

import contextlib
import subprocess
import sys

import sqlalchemy as sa
from benchmark_harness import PulseProcess, WorkerPool, find_free_port, wait_until
from feature_load import WebReader

from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.models.common.home import Home
from prefect_pulse.store.checks import states
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.web.logins import INTAKE_TOKEN_FILE

READ_INTERVAL_S = 3
PULSE_COMMAND = (sys.executable, "-m", "prefect_pulse")


class LocalTarget:
    """`pulse up`, which restarts its own Prefect server."""

    hosts, target_s, check_interval, has_webhooks = ("home",), 30, "3s", True
    process_name, heartbeat_interval = "pulse up", "30s"

    @contextlib.contextmanager
    def run_pulse(self, work_directory, disk_path, toml, env, sources):
        home, port = Home(disk_path / "home"), find_free_port()
        with PulseProcess(home, f"{toml}[intake]\nport = {port}\n", env) as self._pulse:
            self._server = ServerSupervisor(home, Endpoint.from_local_port(home, self._pulse.port))
            token = (home.path / INTAKE_TOKEN_FILE).read_text().strip()
            sources.start_webhook_sender(f"http://127.0.0.1:{port}/alerts", token)
            sources.start_ping_sender(self._pulse.web_port)
            sources.start_message_sender(self.run_command)
            with WebReader(home, self._pulse.web_port, READ_INTERVAL_S) as self.reader:
                yield

    def run_command(self, *arguments):
        return self._pulse.run_command(*arguments)

    def read_output(self):
        return self._pulse.output

    def kill_pulse(self):
        self._pulse.kill_process()

    def restart_pulse(self):
        self._pulse.start(wait=False)

    def is_server_healthy(self):
        return self._server.is_healthy()

    def kill_server(self):
        self._pulse.server.kill()

    def restart_server(self):
        pass


class WorkerPoolTarget:
    """Two process workers with Prefect's default settings, each with its own host name, and `pulse web`."""

    hosts, target_s, check_interval, has_webhooks = ("attic", "barn"), 120, "10s", False
    process_name, heartbeat_interval = "a worker", "3m"  # each heartbeat is a new process

    @contextlib.contextmanager
    def run_pulse(self, work_directory, disk_path, toml, env, sources):
        hosts = "".join(f'[hosts.{host}]\nchecks = "{host}-*"\n' for host in self.hosts)
        with WorkerPool(work_directory, env["PULSE_DATABASE_URL"]) as self._pool:
            home, web_port = Home(self._pool.ensure_home("laptop")), find_free_port()
            home.config.write_text(f"{toml}{hosts}[web]\nport = {web_port}\n")
            self._env = self._pool.env | env | {"PULSE_HOME": str(home.path)}
            self._pool.run_module("laptop", "prefect_pulse", "deploy", "--pool", "pulse", **env)
            self.restart_pulse()
            wait_until(
                lambda: sources.checks.keys() <= set(self._pool.read_store(states.list_names)),
                180,
                "the checks",
            )
            sources.start_ping_sender(web_port)
            sources.start_message_sender(self.run_command)
            with (
                (work_directory / "web.log").open("w") as log,
                subprocess.Popen([*PULSE_COMMAND, "web"], env=self._env, stdout=log, stderr=log) as web,
                contextlib.ExitStack() as stack,
            ):
                stack.callback(web.kill)
                self.reader = stack.enter_context(WebReader(home, web_port, READ_INTERVAL_S))
                wait_until(lambda: self.reader.outcomes["page 200"], 120, "`pulse web`")
                yield

    def run_command(self, *arguments):
        return subprocess.run([*PULSE_COMMAND, *arguments], env=self._env, capture_output=True, text=True)

    def read_output(self):
        return self._pool.output

    def kill_pulse(self):
        """Kill the worker that is sending a notification, together with its monitor run."""
        owner = self._pool.read_store(
            lambda db: db.scalar(sa.select(sa.func.max(outbox.notifications.c.claimed_by)))
        )
        self._pool.kill_worker(owner.partition("/")[0] if owner else self.hosts[0])

    def restart_pulse(self):
        for host in set(self.hosts) - self._pool.workers.keys():
            self._pool.start_worker(host, "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host)

    def is_server_healthy(self):
        return self._pool.server.is_healthy()

    def kill_server(self):
        self._pool.server.stop(timeout_s=0)

    def restart_server(self):
        self._pool.server.start()

"""A real PostgreSQL in a temporary directory, on a free loopback port."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from support.polling import find_free_port, wait_until

PASSWORD = "correct-horse-battery"
# PostgreSQL refuses to run as root.
_OWNER = "postgres" if os.geteuid() == 0 else None


def find_executable(name):
    """Return the path of `name`. Debian does not put the server's programs on the PATH."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=name)


class PostgresServer:
    """A context manager that starts the server, and removes it on exit."""

    def __init__(self, *, durable=True):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="pulse-postgres-"))
        self._data = self.directory / "data"
        self._settings = {"port": self.port, "listen_addresses": "127.0.0.1", "fsync": durable}
        self._settings |= {"unix_socket_directories": "", "shared_buffers": "32MB"}
        self._database_counter = itertools.count(1)
        self._process = None
        (self.directory / "password").write_text(PASSWORD)
        if _OWNER:
            shutil.chown(self.directory, _OWNER)
            shutil.chown(self.directory / "password", _OWNER)
        options = ["-U", "pulse", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale", "--no-sync"]
        assert self._spawn_process("initdb", *options).wait() == 0, (self.directory / "log").read_text()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def build_url(self, database):
        return f"postgresql://pulse:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self, options=""):
        """Create an empty database, and return its URL."""
        name = f"pulse{next(self._database_counter)}"
        self.execute_sql(f"CREATE DATABASE {name} {options}")
        return self.build_url(name)

    def execute_sql(self, statement):
        with psycopg.connect(self.build_url("postgres"), autocommit=True, connect_timeout=10) as connection:
            connection.execute(statement)

    def start(self):
        self._process = self._spawn_process(
            "postgres", *(f"--{key}={value}" for key, value in self._settings.items())
        )
        wait_until(self.is_ready, 60)

    def is_ready(self):
        try:
            self.execute_sql("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def stop(self):
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(60)

    def kill_processes(self):
        """Kill the server and its backends, as a crash would. `start` runs recovery."""
        processes = self._send_signal(signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: not any(map(_is_alive, processes)))

    @contextlib.contextmanager
    def pause_processes(self):
        """Suspend the server and its backends: connections stay open, and get no response."""
        processes = self._send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def _send_signal(self, signum):
        parent = psutil.Process(self._process.pid)
        parent.suspend()  # so that it starts no backend meanwhile
        processes = [*parent.children(), parent]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
        return processes

    def _spawn_process(self, name, *arguments):
        with (self.directory / "log").open("a") as log:
            command = [find_executable(name), "-D", self._data, *arguments]
            return subprocess.Popen(command, user=_OWNER, cwd=self.directory, stdout=log, stderr=log)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

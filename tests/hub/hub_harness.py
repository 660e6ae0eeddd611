"""Real hub processes on free loopback ports, and a raw pulse/1.0 client."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager

import httpx
from websockets.sync.client import connect

from prefect_pulse.models.common.home import Home
from support.database_templates import ensure_database, get_database_url
from support.polling import find_free_port, wait_until

API_TOKEN = "token-of-the-api"


def build_pair_token(one, other):
    return "secret-" + "-".join(sorted([one, other]))


class HubProcess:
    """`pulse hub` in its own home. Edit `registry` before `start`, or call `save_registry` afterwards."""

    def __init__(self, directory, name, **keys):
        self.name, self.home = name, Home(directory / name)
        self.port, self.api_port = _allocate_port(), _allocate_port()
        self.registry = {"agent": name, "port": self.port, "apiPort": self.api_port, "apiToken": API_TOKEN}
        self.registry |= {"peers": {}, **keys}
        self.process = None
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.api_port}",
            headers={"Authorization": f"Bearer {API_TOKEN}"},
            timeout=20,
            verify=False,
        )
        self.home.create_directory()

    def add_peer(self, other, **keys):
        """Register `other`: a `HubProcess` to connect to, or the name of an inbound-only peer."""
        name = getattr(other, "name", other)
        entry = {"token": build_pair_token(self.name, name)}
        if isinstance(other, HubProcess):
            entry |= {"ip": "127.0.0.1", "port": other.port, "hookUrl": f"http://127.0.0.1:{other.port}"}
        self.registry["peers"][name] = entry | keys
        return self

    def save_registry(self):
        temp_file = self.home.path / "draft.json"
        temp_file.write_text(json.dumps(self.registry))
        temp_file.replace(self.home.path / "agent-registry.json")

    def spawn_process(self, **variables):
        self.save_registry()
        ensure_database(self.home)
        variables.setdefault("PULSE_DATABASE_URL", get_database_url(self.home) or "")
        with (self.home.path / "hub.out").open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "prefect_pulse", "hub"],
                env=os.environ | {"PULSE_HOME": str(self.home.path)} | variables,
                cwd=self.home.path,
                stdout=log,
                stderr=log,
            )
        return self

    def start(self, **variables):
        return self.spawn_process(**variables).wait_until_ready()

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.output
            try:
                return self.http.get("/status").is_success
            except httpx.TransportError:
                return False

        wait_until(is_ready, 60, f"the hub {self.name}")
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.wait(15)

    def kill_process(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def output(self):
        return (self.home.path / "hub.out").read_text()

    def get_peer_status(self, name):
        return self.http.get("/status").json()["peers"].get(name, {})

    def wait_for_peer(self, name, **expected):
        expected = expected or {"status": "connected"}
        wait_until(
            lambda: expected.items() <= self.get_peer_status(name).items(),
            description=f"{name} to be {expected}",
        )

    def send_message(self, to, body="Hello", type="notification", **keys):
        response = self.http.post("/send", json={"to": to, "type": type, "payload": {"body": body}, **keys})
        assert response.status_code == 200, response.text
        return response.json()

    def list_bodies(self, conversation):
        rounds = self.http.get(f"/conversations/{conversation}").json().get("rounds", [])
        return [entry["payload"]["body"] for entry in rounds]

    @contextmanager
    def stream_events(self, after=None):
        """Yield an iterator over the `(id, envelope)` pairs of `/events`."""

        def parse_events(lines):
            for line in lines:
                if line.startswith("id: "):
                    serial = int(line[4:])
                elif line.startswith("data: "):
                    yield serial, json.loads(line[6:])

        headers = {} if after is None else {"Last-Event-ID": str(after)}
        with self.http.stream("GET", "/events", headers=headers) as response:
            lines = response.iter_lines()
            assert next(lines) == "retry: 3000"
            yield parse_events(lines)

    @contextmanager
    def connect_as(self, name, **keys):
        """Yield a WebSocket identified as `name`. `features=["ack"]` enables acknowledgements."""
        with connect(f"ws://127.0.0.1:{self.port}", max_size=None, close_timeout=0.2) as socket:
            socket.send(
                json.dumps(
                    {"type": "identify", "agent": name, "token": build_pair_token(self.name, name), **keys}
                )
            )
            assert json.loads(socket.recv(10)) == {"type": "identified", "agent": self.name, **keys}
            yield socket


@contextmanager
def run_hubs(*hubs):
    try:
        for hub in hubs:
            hub.spawn_process()
        yield [hub.wait_until_ready() for hub in hubs]
    finally:
        for hub in hubs:
            hub.kill_process()
            hub.http.close()


def build_mesh(directory, *names, **keys):
    """Return hubs that are registered as each other's peers. They are not started."""
    hubs = [HubProcess(directory, name, **keys) for name in names]
    for hub in hubs:
        for other in hubs:
            if other is not hub:
                hub.add_peer(other)
    return hubs


def build_envelope(sender, to, body="Hello", **keys):
    return {
        "protocol": "pulse/1.0",
        "id": f"msg_{uuid.uuid4()}",
        "conversationId": f"conv_{uuid.uuid4()}",
        "from": sender,
        "to": to,
        "type": "notification",
        "timestamp": "2026-02-27T10:00:00.000Z",
        "payload": {"body": body},
    } | keys


_allocated_ports = set()


def _allocate_port():
    while (port := find_free_port()) in _allocated_ports:
        pass
    _allocated_ports.add(port)
    return port

"""The hub child process that `pulse up` starts, and fake agents that connect to it over pulse/1.0."""

import json
import os
import threading
from contextlib import contextmanager, suppress
from uuid import uuid4

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from prefect_pulse.blocks.hub_client import HubClient, HubError
from prefect_pulse.deployments.services.hub import MAIN_MODULE
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import events
from prefect_pulse.tasks.operations.why import explain_name
from prefect_pulse.utils.child_process import ChildProcess
from support.polling import find_free_port, wait_until


def write_registry(home, **peers):
    """Write a registry of inbound-only peers, so the hub connects to nothing. Existing ports are kept."""
    file = home.path / "agent-registry.json"
    existing = (
        json.loads(file.read_text())
        if file.exists()
        else {"port": find_free_port(), "apiPort": find_free_port()}
    )
    entries = {name: {"token": f"token-of-{name}", **keys} for name, keys in peers.items()}
    (temp_file := file.with_suffix(".new")).write_text(
        json.dumps(existing | {"agent": "home", "peers": entries})
    )
    temp_file.replace(file)


def get_hub_status(home):
    with suppress(HubError):
        return HubClient.locate(home).status()


@contextmanager
def run_hub(home):
    child = ChildProcess(MAIN_MODULE, env=os.environ | {"PULSE_HOME": str(home.path)})
    try:
        wait_until(lambda: child.exit_description or get_hub_status(home))
        assert not child.exit_description
        yield child
    finally:
        child.stop()


def explain_reasons(runtime, name):
    return "\n".join(explain_name(runtime, name, get_utc_now(), deployments=(), last=5).reasons)


def list_events(runtime, *types):
    with runtime.store.read_transaction() as db:
        return events.find_events(db, types=types)


class FakeAgent:
    def __init__(self, home, name, on_message=lambda agent, envelope: None):
        self.name, self.received, self._home = name, [], home
        port = json.loads(home.registry.read_text())["port"]
        self._socket = connect(f"ws://127.0.0.1:{port}", proxy=None).__enter__()
        self._socket.send(json.dumps({"type": "identify", "agent": name, "token": f"token-of-{name}"}))
        assert json.loads(self._socket.recv(10))["type"] == "identified"
        threading.Thread(target=self._receive_messages, args=[on_message], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def send_message(self, body, type="request", conversation=None):
        ids = {"id": f"msg_{uuid4()}", "conversationId": conversation or f"conv_{uuid4()}"}
        envelope = {"protocol": "pulse/1.0", "from": self.name, "to": "home", "type": type, **ids}
        self._socket.send(json.dumps(envelope | {"payload": {"body": body}}))
        return envelope

    def _receive_messages(self, on_message):
        with suppress(ConnectionClosed):
            for envelope in map(json.loads, self._socket):
                if envelope.get("protocol"):
                    self.received.append(envelope)
                    on_message(self, envelope)

"""Load generator for a hub: a peer hub, and one process per direction that sends at the maximum rate."""

import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from benchmark_harness import create_temporary_home, find_free_port

from prefect_pulse.deployments.services.hub import MAIN_MODULE
from prefect_pulse.utils.child_process import ChildProcess

TOKEN = "token-of-the-benchmark"
CONNECTION_COUNT = 8


@contextmanager
def generate_hub_traffic(home):
    """Write a registry for `home` and generate load once its hub responds. Print message rates on exit."""
    ports = {name: {"port": find_free_port(), "apiPort": find_free_port()} for name in ("monitor", "peer")}
    unused_url = f"http://127.0.0.1:{find_free_port()}"
    peers = {
        name: {"ip": "127.0.0.1", "port": hub_ports["port"], "token": TOKEN, "hookUrl": unused_url}
        for name, hub_ports in ports.items()
    }
    delivered = {name: multiprocessing.Value("q") for name in ports}
    senders = [
        multiprocessing.Process(
            target=_send_load, args=[ports[name]["apiPort"], to, delivered[to]], daemon=True
        )
        for name, to in (("monitor", "peer"), ("peer", "monitor"))
    ]
    with create_temporary_home() as peer_home:
        for name, hub_home in (("monitor", home), ("peer", peer_home)):
            registry = {"agent": name, "apiToken": TOKEN, "peers": peers, **ports[name]}
            (hub_home.path / "agent-registry.json").write_text(json.dumps(registry))
        peer = ChildProcess(MAIN_MODULE, env=os.environ | {"PULSE_HOME": str(peer_home.path)})
        start_time = time.monotonic()
        for sender in senders:
            sender.start()
        try:
            yield
        finally:
            for sender in senders:
                sender.kill()
            peer.stop()
    for name, total in delivered.items():
        rate = total.get_obj().value / (time.monotonic() - start_time)
        print(f"{rate:,.0f} messages per second reached the {name}")


def _send_load(port, to, delivered):
    os.nice(10)  # the load generator represents programs on other machines
    # The peer is not authorized to make requests, so Pulse must inspect each one and record a non-reply.
    request = {"to": to, "type": "request", "payload": {"body": "How are things? " * 10}}
    # Without `wait`, a loaded hub responds `queued`. With it, that means the peer is disconnected or lagging.
    body = json.dumps(request | {"wait": True})
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}

    def send_requests(_):
        while True:
            with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port)) as connection:
                while True:
                    connection.request("POST", "/send", body, headers)
                    if not json.load(connection.getresponse()).get("delivered"):
                        break
                    with delivered.get_lock():
                        delivered.value += 1
            time.sleep(0.2)

    list(ThreadPoolExecutor(CONNECTION_COUNT).map(send_requests, range(CONNECTION_COUNT)))

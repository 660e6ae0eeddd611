"""Measure the hub's speed, its durability under `kill -9`, and a full mesh. Prints one JSON object per line.

python benchmarks/hub.py speed [--compare SENDER_API_PORT RECEIVER_API_PORT] [--runs 5]
python benchmarks/hub.py kills [--messages 10000] [--kills 5]
python benchmarks/hub.py mesh [--hubs 20]

`--compare` names two other pulse/1.0 hubs on this machine that are running and connected.
"""

import argparse
import http.client
import json
import os
import queue
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS / "hub"), str(TESTS)]

from hub_harness import API_TOKEN, build_mesh, run_hubs  # noqa: E402

from support.polling import find_free_port, wait_until  # noqa: E402

SENDER_COUNT = 8


class ApiClient:
    """Uses http.client, because httpx's overhead would exceed that of the hub."""

    def __init__(self, port, timeout_s=60):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_s)

    def send_request(self, path, body=None):
        headers = {"Authorization": f"Bearer {API_TOKEN}"}
        self._connection.request("POST" if body else "GET", path, body and json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path} returned HTTP {response.status}: {response.read()[:200]}")
        return response

    def send_message(self, to, text, **fields):
        self.send_request(
            "/send", {"to": to, "type": "notification", "payload": {"body": text}, **fields}
        ).read()


class HubPair:
    def __init__(self, sender_port, receiver_port):
        self._ports = sender_port, receiver_port
        self._name = json.load(ApiClient(receiver_port).send_request("/status"))["agent"]
        self._arrivals = queue.SimpleQueue()
        threading.Thread(
            target=self._record_arrivals,
            args=[ApiClient(receiver_port, None).send_request("/events")],
            daemon=True,
        ).start()

    def measure_speed(self):
        self._measure_latencies(200)
        new_conversation_ms = self._measure_latencies(500)
        long_conversation_ms = self._measure_latencies(500, conversationId=f"conv_{uuid.uuid4()}")
        seconds = self._measure_burst(2000)
        self._measure_burst(200, conversationId=(conversation_id := f"conv_{uuid.uuid4()}"))
        time.sleep(0.5)
        response = ApiClient(self._ports[1]).send_request(f"/conversations/{conversation_id}")
        rounds = json.load(response)["rounds"]
        return {
            "median_ms": statistics.median(new_conversation_ms),
            "median_ms_at_round_500": statistics.median(long_conversation_ms[-50:]),
            "messages_per_s": 2000 / seconds,
            "rounds_kept_of_200": len(rounds),
        }

    def _record_arrivals(self, stream):
        for line in stream:
            if line.startswith(b"data:"):
                self._arrivals.put(time.perf_counter())

    def _measure_latencies(self, count, **fields):
        client, latencies = ApiClient(self._ports[0]), []
        for _ in range(count):
            start_time = time.perf_counter()
            client.send_message(self._name, "x" * 200, **fields)
            latencies.append((self._arrivals.get(timeout=60) - start_time) * 1000)
        return latencies

    def _measure_burst(self, count, **fields):
        def send_batch(_):
            client = ApiClient(self._ports[0])
            for _ in range(count // SENDER_COUNT):
                client.send_message(self._name, "x" * 200, **fields)

        start_time = time.perf_counter()
        with ThreadPoolExecutor(SENDER_COUNT) as pool:
            list(pool.map(send_batch, range(SENDER_COUNT)))
        return max(self._arrivals.get(timeout=60) for _ in range(count)) - start_time


@contextmanager
def run_echo_pair(database_directory=None):
    """Yield the API ports of a sender and a receiver of `hub_echo.py`."""
    ports, relay_port = {role: find_free_port() for role in ("receiver", "sender")}, find_free_port()
    with ExitStack() as stack:
        for role, port in ports.items():
            script = Path(__file__).with_name("hub_echo.py")
            database = [database_directory / f"{role}.db"] if database_directory else []
            process = subprocess.Popen([sys.executable, script, str(port), str(relay_port), role, *database])
            stack.callback(process.kill)
            wait_until(partial(is_listening, process.pid, port))
        yield ports["sender"], ports["receiver"]


def is_listening(pid, port):
    return any(connection.laddr.port == port for connection in psutil.Process(pid).net_connections())


def measure_speed(directory, options):
    with (
        run_hubs(*build_mesh(directory, "a", "b")) as (hub_a, hub_b),
        run_echo_pair() as echo_ports,
        run_echo_pair(directory) as durable_ports,
    ):
        hub_a.wait_for_peer("b")
        pairs = {"pulse": HubPair(hub_a.api_port, hub_b.api_port), "echo": HubPair(*echo_ports)}
        pairs["durable echo"] = HubPair(*durable_ports)
        if options.compare:
            pairs["other"] = HubPair(*options.compare)
        runs = [{name: pair.measure_speed() for name, pair in pairs.items()} for _ in range(options.runs)]
        for name in pairs:
            medians = {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]}
            print_metrics(hubs=name, **medians)
        if options.compare:
            ratios = {
                key: [run["pulse"][key] / run["other"][key] for run in runs] for key in runs[0]["pulse"]
            }
            print_metrics(
                hubs="pulse / other", **{key: statistics.median(value) for key, value in ratios.items()}
            )
        print_metrics(memory_mb=measure_memory_mb(hub_a))
        hub_a.stop(), hub_b.stop()


def measure_durability(directory, options):
    """Kill both hubs under load. A send that gets no response is retried with the same message id."""
    accepted = [0] * SENDER_COUNT
    batch_size = options.messages // SENDER_COUNT

    def send_batch(sender):
        client = ApiClient(hub_a.api_port)
        while (index := accepted[sender]) < batch_size:
            try:
                client.send_message("b", [sender, index], id=f"msg_{sender}_{index}", conversationId="kills")
                accepted[sender] += 1
            except OSError, http.client.HTTPException:
                time.sleep(0.05)
                client = ApiClient(hub_a.api_port)

    with (
        run_hubs(*build_mesh(directory, "a", "b")) as (hub_a, hub_b),
        ThreadPoolExecutor(SENDER_COUNT) as pool,
    ):
        futures = [pool.submit(send_batch, sender) for sender in range(SENDER_COUNT)]
        kill_order = [hub_a, hub_b] * options.kills
        random.Random(0).shuffle(kill_order)
        killed_at = []
        for kill_number, hub in enumerate(kill_order, 1):
            while sum(accepted) < batch_size * SENDER_COUNT * kill_number // (len(kill_order) + 2):
                time.sleep(0.001)
            hub.kill_process()
            killed_at.append(sum(accepted))
            if hub is hub_b:
                # Otherwise the sender would queue all remaining messages while the receiver starts.
                psutil.Process(hub_a.process.pid).suspend()
            hub.start()
            psutil.Process(hub_a.process.pid).resume()
        for future in futures:
            future.result()
        hub_a.wait_for_peer("b", backlog=0)
        sent, recorded = hub_a.list_bodies("kills"), hub_b.list_bodies("kills")
        with hub_b.stream_events(after=0) as events:
            streamed = [message["payload"]["body"] for _, message in islice(events, len(recorded))]
        once_in_order = sent == recorded == streamed and all(
            [index for origin, index in recorded if origin == sender] == list(range(batch_size))
            for sender in range(SENDER_COUNT)
        )
        print_metrics(
            accepted=sum(accepted), recorded=len(recorded), once_in_order=once_in_order, killed_at=killed_at
        )
        return not once_in_order


def measure_mesh(directory, options):
    names = [f"hub{index:02}" for index in range(options.hubs)]

    def is_connected(hub):
        peers = hub.http.get("/peers").json()["peers"]
        return all((peer["status"], peer["direction"]) == ("connected", "outbound") for peer in peers)

    with run_hubs(*build_mesh(directory, *names)) as hubs, ThreadPoolExecutor(len(hubs)) as pool:
        started_at = time.monotonic()
        wait_until(lambda: all(map(is_connected, hubs)), 120)
        connected_at = time.monotonic()
        list(pool.map(lambda hub: hub.send_message("*", hub.name, conversationId="all"), hubs))
        wait_until(lambda: all(sorted(hub.list_bodies("all")) == names for hub in hubs), 120)
        print_metrics(
            hubs=len(hubs),
            settled_after_last_start_s=connected_at - started_at,
            all_broadcasts_recorded_s=time.monotonic() - connected_at,
            links_lost=sum(hub.output.count("Disconnected") for hub in hubs),
            memory_mb=max(map(measure_memory_mb, hubs)),
        )


def measure_memory_mb(hub):
    return psutil.Process(hub.process.pid).memory_info().rss / 1e6


def print_metrics(**metrics):
    metrics["load_average"] = os.getloadavg()[0]
    print(
        json.dumps(
            {key: round(value, 2) if isinstance(value, float) else value for key, value in metrics.items()}
        )
    )


def main():
    benchmarks = {"speed": measure_speed, "kills": measure_durability, "mesh": measure_mesh}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--compare", type=int, nargs=2, metavar="PORT")
    for name, default in {"runs": 5, "messages": 10_000, "kills": 5, "hubs": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pulse-benchmark-") as directory:
        sys.exit(benchmarks[options.benchmark](Path(directory), options))


if __name__ == "__main__":
    main()

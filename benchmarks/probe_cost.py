"""Measure the CPU time of one probe of each check type: `python benchmarks/probe_cost.py [PROBES]`.

Servers are fakes on loopback, and `systemctl`, `smartctl`, `/proc/mdstat` and the sensors are fakes too.
"""

import argparse
import json
import os
import socket
import socketserver
import sqlite3
import ssl
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import dns.message
import dns.rrset
import psutil
import trustme
from benchmark_harness import FakeServer, Response

from fakes.docker import FakeDocker
from fakes.systemd import FakeSystemd
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import Store
from prefect_pulse.tasks.checks import ProbeContext, get_check_class, hardware

SERIES_COUNT, CONTAINER_COUNT, UNIT_COUNT = 1000, 10, 10
TIME_BUDGET_S = 0.3
"""No further probe of a type starts after this wall time."""
HTTP_BODIES = {
    "metrics": "# TYPE depth gauge\n"
    + "".join(f'depth{{queue="q{index}"}} 3\n' for index in range(SERIES_COUNT)),
    "domain": {
        "objectClassName": "domain",
        "events": [{"eventAction": "expiration", "eventDate": "2099-01-01T00:00:00Z"}],
    },
    "api": [],
}
"""The response bodies by the first segment of the path."""
SMART_REPORT = {
    "devices": [{"name": "/dev/sda", "type": "sat"}],
    "smartctl": {"exit_status": 0},
    "smart_status": {"passed": True},
    "serial_number": "1",
}
"""The output of both `smartctl --scan` and a disk's report."""
HARDWARE_FILES = {
    "proc/mdstat": "md0 : active raid1 sdb1[1] sda1[0]\n      976630464 blocks super 1.2 [2/2] [UU]\n",
    "sys/class/hwmon/hwmon0/name": "coretemp\n",
    "sys/class/hwmon/hwmon0/temp1_input": "45000\n",
    "bin/smartctl": f"#!/bin/sh\necho '{json.dumps(SMART_REPORT)}'\n",
}


class DnsHandler(socketserver.BaseRequestHandler):
    def handle(self):
        packet, server_socket = self.request
        response = dns.message.make_response(dns.message.from_wire(packet))
        response.answer.append(dns.rrset.from_text("nas.test.", 60, "IN", "A", "192.0.2.1"))
        server_socket.sendto(response.to_wire(), self.client_address)


def serve_connections(listener, context):
    while True:
        with (
            suppress(OSError),
            listener.accept()[0] as raw_socket,
            context.wrap_socket(raw_socket, server_side=True) if context else raw_socket as connection,
        ):
            connection.recv(9999)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


def start_server(context=None):
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve_connections, args=(listener, context), daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def serve_fakes(pipe, context):
    """Send the servers' addresses to `pipe`, and serve until it receives a message."""
    with (
        FakeServer(lambda request: Response(HTTP_BODIES[request.path.split("/")[1]])) as http_server,
        FakeDocker() as docker,
        socketserver.UDPServer(("127.0.0.1", 0), DnsHandler) as dns_server,
    ):
        threading.Thread(target=dns_server.serve_forever, daemon=True).start()
        for index in range(CONTAINER_COUNT):
            docker.add_container(f"app{index}")
        dns_address = f"127.0.0.1:{dns_server.server_address[1]}"
        pipe.send((start_server(), start_server(context), dns_address, http_server.url, docker.url))
        pipe.recv()
        dns_server.shutdown()


@contextmanager
def run_fakes(ca_file):
    """Yield the servers' addresses. They run in a separate process, so that their CPU time is excluded."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    pipe, child_pipe = get_context("fork").Pipe()
    process = get_context("fork").Process(target=serve_fakes, args=(child_pipe, context), daemon=True)
    process.start()
    try:
        yield pipe.recv()
    finally:
        pipe.send(None)
        process.join()


def install_fake_host(directory):
    """Make the checks read the hardware and run the programs in `directory`."""
    systemd = FakeSystemd(directory / "bin")
    for index in range(UNIT_COUNT):
        systemd.add_unit(f"app{index}.service")
    for name, content in HARDWARE_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    (directory / "bin/smartctl").chmod(0o755)
    hardware.ROOT = directory
    os.environ["PATH"] = f"{directory / 'bin'}:{os.environ['PATH']}"
    (directory / "tasks.md").write_text("- [ ] Renew the domain, due 2099-01-01\n" * 20)
    with closing(sqlite3.connect(directory / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")


def build_check_tables(directory, addresses):
    """Return the settings by row label, which starts with the check type in backticks."""
    plain_address, tls_address, dns_address, url, docker_url = addresses
    ca_file, tasks_file = str(directory / "ca.pem"), str(directory / "tasks.md")
    return {
        "`http`": {"url": f"http://{plain_address}"},
        "`http` over TLS": {"url": f"https://{tls_address}", "ca_file": ca_file},
        "`tcp`": {"host": plain_address},
        "`tls`": {"host": tls_address, "ca_file": ca_file},
        "`dns`": {"name": "nas.test", "resolver": dns_address},
        "`icmp`, 5 packets": {"host": "127.0.0.1"},
        "`domain`": {"domain": "shop.test", "server": url},
        f"`prometheus`, one of {SERIES_COUNT:,} series": {"url": url, "metric": 'depth{queue="q7"}'},
        "`sql` on SQLite": {"url": f"sqlite:///{directory}/shop.db", "query": "SELECT count(*) FROM orders"},
        "`prefect`, no failed runs": {"url": f"{url}/api"},
        f"`docker`, {CONTAINER_COUNT} containers": {"host": docker_url},
        f"`systemd`, {UNIT_COUNT} units": {"units": [f"app{index}" for index in range(UNIT_COUNT)]},
        "`smart`, one disk": {},
        "`raid`, one array": {},
        "`temperature`, one sensor": {},
        "`disk`": {},
        "`memory`": {},
        "`cpu`": {},
        "`process`": {"name": psutil.Process().name()},
        "`file`": {"path": tasks_file},
        "`tasks`": {"path": tasks_file},
        "`ping`": {"every": "24h"},
        "`command`": {"command": "true"},
        "`python`": {"function": lambda: {"status": "ok"}},
    }


def measure_check_types(home, directory, probe_count):
    """Yield each row's label, the mean CPU time of a probe in seconds, and the first reading."""
    install_fake_host(directory)
    with run_fakes(directory / "ca.pem") as addresses, closing(Store.open_and_migrate(home)) as store:
        for label, table in build_check_tables(directory, addresses).items():
            check_type = label.split("`")[1]
            check = get_check_class(check_type).model_validate(table)
            probe = ProbeContext(check_type, get_utc_now(), home, store)
            first_reading, cpu_times = check.run_probe(probe), []
            deadline = time.monotonic() + TIME_BUDGET_S
            while len(cpu_times) < probe_count and time.monotonic() < deadline:
                start_time = time.process_time()
                check.run_probe(probe)
                cpu_times.append(time.process_time() - start_time)
            yield label, sum(cpu_times) / len(cpu_times), first_reading


def measure_probes(instance, stopwatch):
    """Record the rows for interfaces.py. A child process has no threads whose CPU time would count."""
    output = instance.run_process(sys.executable, __file__, "--json", "--home", str(instance.home.path))
    for label, probe_s in map(json.loads, output.splitlines()):
        stopwatch.record_row(label, [probe_s])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probes", nargs="?", type=int, default=200, help="the most probes of each type")
    parser.add_argument(
        "--home", type=Path, help="the home whose database the probes use; default: a new one"
    )
    parser.add_argument("--json", action="store_true", help="print each label and time as a JSON array")
    options = parser.parse_args()
    if options.probes < 1:
        parser.error("probes must be positive")
    with tempfile.TemporaryDirectory() as directory:
        home = Home(options.home or Path(directory))
        for label, probe_s, reading in measure_check_types(home, Path(directory), options.probes):
            if reading.status == "unknown":  # it may have returned before the measured work
                print(f"{label} is skipped: {reading.message}", file=sys.stderr)
            elif options.json:
                print(json.dumps([label, probe_s]))
            else:
                print(
                    f"{label:36} {probe_s * 1000:5.2f} ms  "
                    f"{100 * probe_s / 60:.2%} at 100 a minute  {reading.status}"
                )


if __name__ == "__main__":
    main()

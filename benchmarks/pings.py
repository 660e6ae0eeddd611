"""Send pings to `pulse up` at a fixed rate, kill it with SIGKILL under that load, and count what it stored.

HTTP checks run meanwhile, and their server measures how late each probe arrives.
"""

import argparse
import asyncio
import time
from collections import Counter, defaultdict
from contextlib import closing
from itertools import count
from uuid import uuid4

import psutil
from benchmark_harness import FakeServer, PulseProcess, Response, create_temporary_home

from prefect_pulse.store import Store
from prefect_pulse.store.checks import pings

HTTP_CHECK_COUNT, HTTP_INTERVAL_S = 50, 5
BODY = b"snapshot 4f1c saved: 1,204 files, 83.2 MiB added\n"


class LoadGenerator:
    """Opens a connection for each ping, as curl does, and does not wait for a response before the next."""

    def __init__(self, port, tokens):
        self.port, self.tokens = port, tokens
        self.sent, self.acknowledged, self.latencies_s = Counter(), Counter(), []
        self.errors, self.is_killed = Counter(), False

    async def send_ping(self, name, due):
        head = (
            f"POST /ping/{self.tokens[name]} HTTP/1.1\r\nHost: pulse\r\nContent-Length: {len(BODY)}\r\n\r\n"
        )
        self.sent[name] += 1
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            with closing(writer):
                writer.write(head.encode() + BODY)
                response = await reader.read(1000)
        except OSError as error:
            response = type(error).__name__.encode()
        if response.startswith(b"HTTP/1.1 200"):
            self.acknowledged[name] += 1
            self.latencies_s.append(time.monotonic() - due)
        elif not self.is_killed:
            self.errors[response.partition(b"\r")[0].decode() or "closed without a response"] += 1

    async def run_load(self, rate, duration_s, kill_process):
        names, start_time = list(self.tokens), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for index in range(rate * duration_s):
                due = start_time + index / rate
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self.send_ping(names[index % len(names)], due))
            self.is_killed = True
            kill_process()


def compute_probe_delays(arrivals, start_time, end_time):
    """Return the delay of each probe that was due in the period. No probe is early, which fixes the grid."""
    delays = []
    for times in arrivals.values():
        origin = min(arrival - index * HTTP_INTERVAL_S for index, arrival in enumerate(times))
        for due in count(origin, HTTP_INTERVAL_S):
            if due > end_time - 1:
                break
            if due >= start_time:
                delays.append(next((max(at - due, 0) for at in times if at > due - 0.01), float("inf")))
    return sorted(delays)


def format_percentiles(values):
    median, p99 = (values[len(values) * percent // 100] for percent in (50, 99))
    return f"median {median:.3f} s, 99th percentile {p99:.3f} s, maximum {values[-1]:.3f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=500, help="pings a second")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--jobs", type=int, default=200, help="the number of ping checks")
    options = parser.parse_args()
    tokens, arrivals = {f"job{index}": uuid4() for index in range(options.jobs)}, defaultdict(list)

    def handle_request(request):
        arrivals[request.path].append(time.monotonic())
        return Response("")

    with FakeServer(handle_request) as web_server, create_temporary_home() as home:
        toml = "".join(
            f'[checks.c{index}]\ntype = "http"\nurl = "{web_server.url}/{index}"\nevery = {HTTP_INTERVAL_S}\n'
            for index in range(HTTP_CHECK_COUNT)
        ) + "".join(
            f'[checks.{name}]\ntype = "ping"\nevery = "1h"\ntoken = "{token}"\n'
            for name, token in tokens.items()
        )
        with PulseProcess(home, toml) as pulse:
            time.sleep(2 * HTTP_INTERVAL_S)
            process, load = psutil.Process(pulse.process.pid), LoadGenerator(pulse.web_port, tokens)
            cpu_times_s, start_time = [sum(process.cpu_times()[:2])], time.monotonic()

            def kill_process():
                cpu_times_s.append(sum(process.cpu_times()[:2]))
                process.kill()

            asyncio.run(load.run_load(options.rate, options.seconds, kill_process))
            pulse.process.wait()
        with closing(Store(home.database)) as store, store.read_transaction() as db:
            stored = Counter({name: job.ping_count for name, job in pings.JOB_STATES.get_all(db).items()})

    delays = compute_probe_delays(arrivals, start_time, start_time + options.seconds)
    print(f"{load.sent.total():,} pings sent to {options.jobs} checks in {options.seconds} s")
    print(f"{load.acknowledged.total():,} acknowledged, errors before the kill: {dict(load.errors) or 0}")
    print(f"{stored.total():,} stored, {(load.acknowledged - stored).total()} acknowledged but lost")
    print(f"response time: {format_percentiles(sorted(load.latencies_s))}")
    print(f"{len(delays)} probes, {sum(delay <= 1 for delay in delays) / len(delays):.1%} within 1 s")
    print(f"probe delay: {format_percentiles(delays)}")
    print(f"CPU of `pulse up`: {(cpu_times_s[1] - cpu_times_s[0]) / options.seconds:.0%} of one core")


if __name__ == "__main__":
    main()

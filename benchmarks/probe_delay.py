"""Measure how late 1,000 HTTP checks a minute reach their server, while 50 of them get no response."""

import argparse
import time
from collections import defaultdict
from contextlib import nullcontext
from itertools import pairwise

from benchmark_harness import FakeServer, PulseProcess, Response, create_temporary_home, format_http_checks
from hub_traffic import generate_hub_traffic

from prefect_pulse.tasks.monitor.probe import MAX_PROBES_PER_SECOND

CHECK_COUNT, HANGING_EVERY, INTERVAL_S = 1000, 20, 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--hub", action="store_true", help="with hub traffic in both directions")
    options = parser.parse_args()
    rounds, arrivals = options.rounds, defaultdict(list)

    def handle_request(request):
        index = int(request.path[1:])
        arrivals[index].append(time.monotonic())
        if index % HANGING_EVERY == 0:
            web_server.stopping.wait(30)
        return Response("")

    with (
        FakeServer(handle_request) as web_server,
        create_temporary_home() as home,
        generate_hub_traffic(home) if options.hub else nullcontext(),
        PulseProcess(home, format_http_checks(web_server.url, CHECK_COUNT)),
    ):
        time.sleep(rounds * INTERVAL_S)

    # Check n is due n/100 s into each minute. No probe is early, so the earliest arrival marks the start.
    healthy = [index for index in range(CHECK_COUNT) if index % HANGING_EVERY]
    # Only first arrivals are used, because a later one may be a confirmation probe.
    start_time = min(
        arrivals[index][0] - index / MAX_PROBES_PER_SECOND for index in healthy if arrivals[index]
    )
    early_count = sum(
        any(later - earlier < INTERVAL_S / 2 for earlier, later in pairwise(arrivals[index]))
        for index in healthy
    )
    delays = []
    for index in range(CHECK_COUNT):
        for round_index in range(rounds):
            due = start_time + round_index * INTERVAL_S + index / MAX_PROBES_PER_SECOND
            delays.append(
                next((arrival - due for arrival in arrivals[index] if arrival > due - 0.1), float("inf"))
            )
    delays.sort()
    on_time = sum(delay <= 1 for delay in delays) / len(delays)
    print(f"{len(delays):,} probes, from a cold start: {on_time:.1%} within 1 s")
    print(f"{early_count} healthy checks were probed again before they were due")
    print(f"median {delays[len(delays) // 2]:.3f} s, 99th percentile {delays[len(delays) * 99 // 100]:.3f} s")


if __name__ == "__main__":
    main()

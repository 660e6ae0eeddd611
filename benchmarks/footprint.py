"""Measure the memory, CPU and disk usage of all Pulse processes, with 100 healthy HTTP checks a minute."""

import argparse
import sqlite3
import time
from contextlib import closing

import psutil
from benchmark_harness import (
    FakeAnthropic,
    FakeServer,
    FakeSlack,
    PulseProcess,
    Response,
    create_temporary_home,
    format_http_checks,
    wait_until,
)


def measure_stored_bytes(home):
    """Return the size of `home`, excluding write-ahead logs, which are reused and do not grow unbounded."""
    total = 0
    for file in home.path.rglob("*"):
        if file.suffix == ".db":
            with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as db:
                total += db.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                ).fetchone()[0]
        elif file.is_file() and not file.name.endswith(("-wal", "-shm")):
            total += file.stat().st_size
    return total


def list_processes(pulse):
    parent = psutil.Process(pulse.process.pid)
    return [parent, *parent.children(recursive=True)]


def measure_cpu_seconds(pulse):
    return [sum(process.cpu_times()[:4]) for process in list_processes(pulse)]


def format_memory(pulse):
    """Return the proportional set size, which divides a shared page among the processes that map it."""
    sizes = [process.memory_full_info().pss / 2**20 for process in list_processes(pulse)]
    return f"{sum(sizes):.0f} MB PSS ({' + '.join(f'{size:.0f}' for size in sizes)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="duration; 60 includes every hourly job")
    parser.add_argument("--chat", action="store_true", help="with Slack connected over Socket Mode")
    options = parser.parse_args()
    failing_paths = set()
    web_server = FakeServer(lambda request: Response("", 503 if request.path in failing_paths else 200))

    with web_server, FakeSlack() as slack, FakeAnthropic() as llm, create_temporary_home() as home:
        channel = slack.to_toml(allowed_users=[slack.user] if options.chat else [])
        toml = f'[brain]\nbase_url = "{llm.url}"\n{channel}{format_http_checks(web_server.url, 100)}'
        with PulseProcess(home, toml, {"ANTHROPIC_API_KEY": llm.key}) as pulse:
            time.sleep(70)
            cpu_before, bytes_before, seconds = (
                measure_cpu_seconds(pulse),
                measure_stored_bytes(home),
                options.minutes * 60,
            )
            time.sleep(seconds)
            cpu_percents = [
                100 * (after - before) / seconds
                for before, after in zip(cpu_before, measure_cpu_seconds(pulse), strict=True)
            ]
            breakdown = " + ".join(f"{percent:.1f}" for percent in cpu_percents)
            print("Each sum is Pulse + the Prefect server.")
            print(f"healthy: {format_memory(pulse)}")
            print(f"CPU: {sum(cpu_percents):.1f}% of a core ({breakdown})")
            print(
                f"disk: {(measure_stored_bytes(home) - bytes_before) / 2**20 * 86400 / seconds:.1f} MB a day"
            )
            failing_paths.add("/0")
            wait_until(lambda: slack.messages and llm.calls, 180)
            time.sleep(10)
            print(f"after a diagnosed alert: {format_memory(pulse)}")


if __name__ == "__main__":
    main()

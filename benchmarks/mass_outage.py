"""Measure the time to notify when 500 of 5,000 HTTP checks fail, while other programs keep the CPU busy."""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import psutil
from benchmark_harness import FakeAnthropic, FakeSlack, PulseProcess, create_temporary_home, wait_until
from mass_outage_targets import FAILING_PATH, run_targets

FAILING_EVERY, POLL_INTERVAL_S, TARGET_S = 10, 0.5, 60
_SPIN_SCRIPT = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
_STAGE_QUERIES = {
    "first failed probe": "SELECT min(opened_at) FROM incidents",
    "first confirmation": "SELECT min(raised_at) FROM alerts WHERE incident_id IS NOT NULL",
    "first batch": "SELECT min(created_at) FROM diagnosis_requests",
    "first LLM reservation": "SELECT min(started_at) FROM calls",
    "first diagnosis": "SELECT min(finished_at) FROM diagnosis_requests WHERE outcome = 'answered'",
    "the last incident's first failed probe": "SELECT max(opened_at) FROM incidents",
}


@contextmanager
def run_busy_processes(process_count):
    with ExitStack() as stack:
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN_SCRIPT]))
            stack.callback(process.kill)
        yield


def format_checks(check_count, healthy_port, failing_ports):
    """Return the TOML of the checks. Every tenth, named f0, f10, …, uses one of `failing_ports`."""
    tables = []
    for index in range(check_count):
        name, address = f"c{index}", f"{healthy_port}/{index}"
        if index % FAILING_EVERY == 0:
            port = failing_ports[index // FAILING_EVERY % len(failing_ports)]
            name, address = f"f{index}", f"{port}{FAILING_PATH}/{index}"
        tables.append(f'[checks.{name}]\ntype = "http"\nurl = "http://127.0.0.1:{address}"\n')
    return "".join(tables)


def query_column(home, statement):
    with closing(sqlite3.connect(f"file:{home.database}?mode=ro", uri=True, timeout=30)) as db:
        return [row[0] for row in db.execute(statement)]


def list_notified_checks(home):
    """Return the checks that a sent notification or update names or counts."""
    # On Slack, an update is dropped only if it was merged into its alert before that was sent.
    statement = """SELECT checks FROM notifications WHERE state = 'sent' OR state = 'dropped'
        AND parent_id IN (SELECT id FROM notifications WHERE state = 'sent')"""
    return {name for row in query_column(home, statement) for name in json.loads(row)}


def print_timeline(home, failed_at):
    """Print when the first failure reached each stage, in seconds after the datetime `failed_at`."""
    for label, statement in _STAGE_QUERIES.items():
        if (value := query_column(home, statement)[0]) is not None:
            stage_at = datetime.fromisoformat(value).replace(tzinfo=UTC)
            print(f"  {(stage_at - failed_at).total_seconds():5.1f} s: {label}")


def measure_outage(options, is_failing_at_start):
    failing_count = len(range(0, options.checks, FAILING_EVERY))
    port_count = {"shared": 1, "grouped": 2, "separate": 1 + failing_count}[options.layout]
    with (
        run_targets(port_count, options.failure) as (ports, start_outage),
        FakeSlack() as slack,
        FakeAnthropic() as llm,
        create_temporary_home() as home,
    ):
        llm.default_reply = lambda _: time.sleep(options.model_seconds) or "The servers are down."
        checks = format_checks(options.checks, ports[0], ports[1:] or ports)
        toml = f'[brain]\nbase_url = "{llm.url}"\n{slack.to_toml()}{checks}'
        pulse = PulseProcess(home, toml, {"ANTHROPIC_API_KEY": llm.key})
        with closing(pulse), run_busy_processes(options.busy):
            if is_failing_at_start:
                start_outage()
            failed_at, cpu_before_s = time.monotonic(), 0
            pulse.start(wait=False)
            process = psutil.Process(pulse.process.pid)
            print(f"  process {process.pid} started in {time.monotonic() - failed_at:.0f} s", flush=True)
            if not is_failing_at_start:
                statement = "SELECT count(*) FROM check_states"
                wait_until(lambda: time.sleep(1) or query_column(home, statement)[0] == options.checks, 600)
                start_outage()
                failed_at, cpu_before_s = time.monotonic(), sum(process.cpu_times()[:2])

            first_s, peak_bytes, peak_threads = None, 0, 0
            while (elapsed_s := time.monotonic() - failed_at) < options.timeout:
                notified = list_notified_checks(home)
                failing_notified = sum(name.startswith("f") for name in notified)
                if failing_notified and first_s is None:
                    first_s = elapsed_s
                    print(f"  first notification: {first_s:.0f} s (target: {TARGET_S} s)", flush=True)
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                peak_threads = max(peak_threads, process.num_threads())
                if failing_notified >= failing_count:
                    break
                time.sleep(POLL_INTERVAL_S)

            print_timeline(home, datetime.now(UTC) - timedelta(seconds=time.monotonic() - failed_at))
            cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
            edit_count = sum(post["edits"] for post in slack.messages)
            print(f"  {failing_notified} of {failing_count} failing checks notified after {elapsed_s:.0f} s")
            print(f"  {query_column(home, 'SELECT count(*) FROM incidents')[0]} incidents opened")
            print(f"  {sum(name.startswith('c') for name in notified)} healthy checks notified")
            print(f"  {len(slack.messages)} posts, {edit_count} edits, {len(llm.calls)} LLM calls")
            print(f"  CPU time: {cpu_s:.0f} s; load average: {os.getloadavg()[0]:.1f}")
            print(f"  peak: {peak_bytes / 2**20:.0f} MB resident, {peak_threads} threads", flush=True)
            if options.verbose:
                print(pulse.output, *slack.get_texts(), sep="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, default=2, help="the number of spinning processes")
    parser.add_argument("--checks", type=int, default=5000, help="the number of checks; a tenth fail")
    parser.add_argument(
        "--layout",
        choices=("shared", "grouped", "separate"),
        default="separate",
        help="the failing checks share the healthy checks' port, share another port, or have one each",
    )
    parser.add_argument("--failure", choices=("status", "refuse", "hang"), default="status")
    parser.add_argument("--only", choices=("start", "running"), help="run one of the two scenarios")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for all notifications")
    parser.add_argument("--model-seconds", type=float, default=4, help="response time of the LLM")
    parser.add_argument("--verbose", action="store_true", help="print Pulse's output and the notifications")
    options = parser.parse_args()
    if (options.layout, options.failure) == ("shared", "refuse"):
        parser.error("--failure refuse needs --layout grouped or separate")
    if options.only != "running":
        print("Failing from the start, timed from the launch of `pulse up`:", flush=True)
        measure_outage(options, is_failing_at_start=True)
    if options.only != "start":
        print("Failing after every check has passed once, timed from the outage:", flush=True)
        measure_outage(options, is_failing_at_start=False)


if __name__ == "__main__":
    main()

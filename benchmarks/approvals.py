"""100 simultaneous approvals of one action, with a kill -9 among them.

Target: the command runs at most once, and an unknown outcome is reported as unknown.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from benchmark_harness import FakeSlack, PulseProcess, create_temporary_home, wait_until

from prefect_pulse.cli.action import action
from prefect_pulse.models.actions.runs import Outcome, RunState
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store import actions, events
from prefect_pulse.tasks.operations.actions import get_incident_actions
from prefect_pulse.tasks.pipeline import run_pipeline_once
from prefect_pulse.tasks.runtime.context import Runtime

APPROVAL_COUNT = 100
RUN_KEY = "1/1/restart"
CONFIG = """
[checks.shop]
type = "command"
command = "test -e fixed"
nagios = false
confirmations = 1

[actions.restart]
command = ["sh", "-c", "echo run >> runs.txt; sleep 3; touch fixed"]
checks = ["shop"]
"""
KILL_POINTS = ("queued", "running", "spawned", "verifying")
"""The kill is sent as soon as the run is observed at this point."""


def get_run(runtime):
    with runtime.store.read_transaction() as db:
        return actions.get_run(db, RUN_KEY)


def wait_for_kill_point(runtime, kill_point):
    states, deadline = list(RunState), time.monotonic() + 120
    while time.monotonic() < deadline:
        if kill_point == "spawned":
            if (runtime.home.path / "runs.txt").exists():
                return get_run(runtime)
        elif (run := get_run(runtime)) and states.index(run.state) >= states.index(RunState(kill_point)):
            return run
        time.sleep(0.001)
    raise TimeoutError(f"the run did not reach the kill point {kill_point}")


def approve_in_child(home, start_pipe):
    os.environ["PULSE_HOME"] = str(home.path)
    sys.stdout = sys.stderr = (home.path / f"output-{os.getpid()}.txt").open("w", buffering=1)
    os.read(start_pipe, 1)
    try:
        action("restart")
    except PulseError as error:  # a refusal, which `pulse` prints
        print(error)


def measure_cli_processes(home, kill_point):
    """Fork 100 `pulse action` processes, and kill the one that runs the command and nine others."""
    home.config.write_text(CONFIG)
    context = multiprocessing.get_context("fork")  # 100 interpreter starts would not be simultaneous
    reader, writer = os.pipe()  # a Barrier deadlocks if a process is killed while it holds the lock
    children = [context.Process(target=approve_in_child, args=(home, reader)) for _ in range(APPROVAL_COUNT)]
    for child in children:
        child.start()
    runtime = Runtime(home)
    try:
        run_pipeline_once(runtime)
        os.write(writer, bytes(APPROVAL_COUNT))
        run = wait_for_kill_point(runtime, kill_point)
        owners = [child for child in children if f"/{child.pid}/" in run.owner]
        victims = [*owners, *random.Random(0).sample(children, 10 - len(owners))]
        for child in victims:
            child.kill()
        for child in victims:
            child.join()
        run = get_run(runtime)
        is_lost = run.state is RunState.RUNNING and any(f"/{child.pid}/" in run.owner for child in victims)
        for child in children:
            child.join(300)
    finally:
        for child in children:
            child.kill()
        os.close(reader)
        os.close(writer)
    output = "".join(file.read_text() for file in home.path.glob("output-*.txt"))
    assert "Traceback" not in output, output[-3000:]
    return runtime, is_lost, output


def measure_pulse_up(home, kill_point):
    """Send 50 Slack presses and 50 form posts to `pulse up`, kill it, restart it and repeat all of them."""
    home.create_directory()
    (home.path / "web-login").write_text("ada:benchmark-password")
    with FakeSlack(burst=1000) as slack:
        pulse = PulseProcess(home, CONFIG + slack.to_toml("ops", [slack.user]))
        try:
            pulse.start(wait=False)
            wait_until(lambda: slack.messages and slack.connected, 120)
            runtime, alert = Runtime(home), slack.messages[0]
            [offer] = get_incident_actions(runtime, 1).offers
            url, barrier = f"http://127.0.0.1:{pulse.web_port}", threading.Barrier(APPROVAL_COUNT)
            client = httpx.Client(base_url=url, auth=("ada", "benchmark-password"), timeout=60)

            def send_approval(index):
                barrier.wait()
                with suppress(httpx.TransportError):
                    if index % 2:
                        client.post("/actions/approve", data={"offer": str(offer.token)})
                    else:
                        slack.simulate_press("Run restart", alert)

            with client, ThreadPoolExecutor(APPROVAL_COUNT) as pool:
                approvals = pool.map(send_approval, range(APPROVAL_COUNT))
                wait_for_kill_point(runtime, kill_point)
                pulse.process.send_signal(signal.SIGKILL)
                pulse.process.wait()
                is_lost = get_run(runtime).state is RunState.RUNNING
                list(approvals)
                pulse.start()
                list(pool.map(send_approval, range(APPROVAL_COUNT)))
            wait_until(lambda: get_run(runtime).state is RunState.FINISHED, 180)
            headline = get_run(runtime).headline
            # The replies to repeated presses quote the headline too, but after their own first line.
            wait_until(lambda: any(is_report(text, headline) for text in slack.get_texts()), 180)
            return runtime, is_lost, "\n".join(slack.get_texts())
        finally:
            pulse.close()


def is_report(text, headline):
    return headline in text and "Already approved" not in text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=("cli", "up"), action="append")
    parser.add_argument("--kill-point", choices=KILL_POINTS, action="append")
    arguments, has_passed = parser.parse_args(), True
    print("mode  kill point  approvals accepted  executions  result lost  reported")
    for mode in arguments.mode or ("cli", "up"):
        for kill_point in arguments.kill_point or KILL_POINTS:
            with create_temporary_home() as home:
                measure = measure_cli_processes if mode == "cli" else measure_pulse_up
                runtime, is_lost, output = measure(home, kill_point)
                run, file = get_run(runtime), home.path / "runs.txt"
                execution_count = len(file.read_text().splitlines()) if file.exists() else 0
                with runtime.store.read_transaction() as db:
                    accepted_count = len(events.find_events(db, types=["action.approved"]))
                runtime.store.close()
            has_passed &= (
                accepted_count == 1
                and execution_count <= 1
                and run.headline in output
                and (run.outcome is Outcome.UNKNOWN or (execution_count == 1 and not is_lost))
            )
            columns = f"{mode:<6}{kill_point:<12}{accepted_count:<20}{execution_count:<12}{is_lost!s:<13}"
            print(columns + run.headline, flush=True)
    print(f"Target {'met' if has_passed else 'MISSED'}. CPU time: {sum(os.times()[:4]):.0f} s")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())

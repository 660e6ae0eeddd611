"""Trigger distinct problems while Pulse's processes are killed, its disk fills and its services fail.

A problem counts as notified only when a post that Slack accepted names it outside its evidence, or, for a
check with a `service`, when an edit does. Each kill occurs while a post is in flight. After each recovery,
"resumed" is the time until every host has notified a pending problem, and "caught up" is the time until all
problems triggered so far are notified. Requires Linux and root (tmpfs).
"""

import argparse
import contextlib
import math
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from benchmark_harness import FakeAnthropic, FakeSlack, create_temporary_home, wait_until
from fault_environment import BillingAnthropic, BillingOpenAi, RecordingSlack, TmpfsDisk
from fault_problems import ProblemSources, generate_problems
from fault_targets import LocalTarget, WorkerPoolTarget
from feature_load import GaugeExporter, approve_latest_action, build_llm_reply, count_events, format_features

from fakes.anthropic import DIAGNOSIS, HANG, MODELS
from support.postgres_server import PostgresServer

BUDGET_USD = 0.05
"""Small enough to be exhausted."""
OUTAGE_S, TRIGGER_PERIOD_S = 20, 35
WARM_UP_SCRAPE_COUNT = 120
ESCALATION_TIMEOUT_S = 120


@dataclass
class FaultOutcome:
    fault: str
    kill_count: int
    started_at: float
    recovered_at: float = math.inf


class FaultInjector:
    """Each fault method injects one fault, and returns the monotonic time at which it was removed."""

    def __init__(self, target, slack, llm, disk, postgres):
        self.target, self.slack, self.llm, self.disk, self.postgres = target, slack, llm, disk, postgres

    def build_plan(self, rng):
        """Return `(name, kill_count, inject)` for each fault. The LLM fails first, while budget remains."""
        other_faults = [
            (f"kill {self.target.process_name}", 1, self.kill_pulse),
            ("kill the Prefect server", 1, self.kill_server),
            *([("kill PostgreSQL", 1, self.kill_postgres)] if self.postgres else []),
            ("fill the disk", 0, self.fill_disk),
            ("fail the channel", 0, self.fail_channel),
        ]
        return [("block the LLM", 0, self.block_llm), *rng.sample(other_faults, len(other_faults))]

    def kill_pulse(self):
        return self._kill_and_restart(self.target.kill_pulse, self.target.restart_pulse, 5)

    def kill_server(self):
        return self._kill_and_restart(self.target.kill_server, self.target.restart_server, 5)

    def kill_postgres(self):
        return self._kill_and_restart(self.postgres.kill_processes, self.postgres.start, OUTAGE_S)

    def fill_disk(self):
        # Longer than the other outages, because a database first uses the free pages in its own files.
        self.disk.fill_for(1.5 * OUTAGE_S)
        if self.postgres and not self.postgres.is_ready():
            self.postgres.stop()
            self.postgres.start()
        return time.monotonic()

    def fail_channel(self):
        self.slack.reject_requests(OUTAGE_S)
        time.sleep(OUTAGE_S)
        return time.monotonic()

    def block_llm(self):
        self.llm.default_reply = HANG
        time.sleep(OUTAGE_S)
        self.llm.default_reply = DIAGNOSIS
        return time.monotonic()

    def _kill_and_restart(self, kill, restart, downtime_s):
        with self.slack.intercept_post() as is_intercepted:
            kill()
        if not is_intercepted:
            print("No post was in flight at this kill.")
        time.sleep(downtime_s)
        recovered_at = time.monotonic()
        restart()
        return recovered_at


def trigger_problems(sources, problems):
    for problem in problems:
        sources.trigger_problem(problem)
        time.sleep(TRIGGER_PERIOD_S / len(problems))


def wait_until_notified(problems, timeout):
    with contextlib.suppress(AssertionError):  # the report lists the lost problems
        wait_until(lambda: all(problem.notified_at for problem in problems), timeout)


def run_faults(injector, sources, problems, rng):
    """Inject each fault while its share of `problems` is triggered before, during and after it."""
    outcomes, plan, (*problems, anomaly) = [], injector.build_plan(rng), problems
    for index, (name, kill_count, inject) in enumerate(plan):
        wait_until(injector.target.is_server_healthy, 300, "the Prefect server")
        batch = problems[index :: len(plan)]
        trigger_thread = threading.Thread(target=trigger_problems, args=(sources, batch), daemon=True)
        trigger_thread.start()
        approve_latest_action(injector.slack)
        time.sleep(rng.uniform(1, 3))
        print(f"{name} …", file=sys.stderr)
        outcome = FaultOutcome(name, kill_count, time.monotonic())
        outcome.recovered_at = inject()
        outcomes.append(outcome)
        if inject == injector.kill_pulse:
            warm_scrape_count = sources.exporter.scrape_count + WARM_UP_SCRAPE_COUNT
        triggered = [problem for problem in batch if problem.triggered_at]
        wait_until_notified(triggered, 1.5 * injector.target.target_s)
        trigger_thread.join()
    # A kill discards what the detector learned since its last save, so it warms up after the last fault.
    wait_until(lambda: sources.exporter.scrape_count >= warm_scrape_count, 600, "the detector's warm-up")
    sources.trigger_problem(anomaly)
    wait_until_notified([*problems, anomaly], 2 * injector.target.target_s)
    time.sleep(3)  # wait for a late duplicate
    wait_until(injector.target.is_server_healthy, 300, "the Prefect server")
    return outcomes


def list_unescalated(problems, pager):
    text = "\n".join(pager.get_texts())
    return [problem for problem in problems if problem.kind == "ping" and problem.expected_text not in text]


def print_delays(problems):
    """Print the time from trigger to notification, which includes the outages, for each kind of problem."""
    delays_by_kind = defaultdict(list)
    for problem in problems:
        kind = f"{problem.kind} with a service" if problem.service else problem.kind
        delays_by_kind[kind].append(problem.notified_at - problem.triggered_at)
    for kind, delays in sorted(delays_by_kind.items()):
        print(f"delay, {kind}: median {statistics.median(delays):.0f} s, maximum {max(delays):.0f} s")


def print_report(outcomes, problems, target, slack, pager, llms):
    """Print the results, and return whether every target was met."""
    lost = [problem for problem in problems if not problem.notified_at]
    unescalated, usd = list_unescalated(problems, pager), sum(llm.usd for llm in llms)
    targets_met = not lost and not unescalated and usd <= BUDGET_USD
    print(f"{'fault':26}{'duplicates':>10}{'resumed':>10}{'caught up':>11}   direct message")
    end_times = [*(outcome.started_at for outcome in outcomes[1:]), math.inf]
    for outcome, end_time in zip(outcomes, end_times, strict=True):
        start_time, recovered_at = outcome.started_at, outcome.recovered_at
        pending = [problem for problem in problems if (problem.notified_at or math.inf) > recovered_at]
        delays = [(problem, (problem.notified_at or math.inf) - recovered_at) for problem in pending]
        # A message is excluded, because `pulse notify` sends it itself while Pulse is not running.
        alert_delays = [(problem, delay) for problem, delay in delays if problem.kind != "message"]
        resumed_s = max(
            min((delay for problem, delay in alert_delays if problem.host == host), default=0)
            for host in target.hosts
        )
        caught_up_s = max(
            (delay for problem, delay in delays if problem.triggered_at <= recovered_at), default=0
        )
        duplicate_count = sum(start_time <= timestamp < end_time for timestamp in slack.duplicate_times)
        direct_delays = ", ".join(
            f"after {timestamp - start_time:.0f} s"
            for timestamp in slack.direct_message_times
            if start_time <= timestamp < end_time
        )
        print(
            f"{outcome.fault:26}{duplicate_count:10}{resumed_s:8.0f} s{caught_up_s:9.0f} s   "
            f"{direct_delays or 'none'}"
        )
        targets_met &= duplicate_count <= outcome.kill_count and resumed_s <= target.target_s
    print(f"targets: at most one duplicate post per kill, resumed within {target.target_s} s")
    print(f"lost: {len(lost)} of {len(problems):,}, in {len(slack.messages)} posts", *lost[:10], sep="\n")
    print_delays([problem for problem in problems if problem.notified_at])
    print(f"notified by an edit: {sum(problem.is_notified_by_edit for problem in problems)}")
    print(f"critical problems not escalated: {len(unescalated)}", *unescalated[:10], sep="\n")
    call_counts = " + ".join(str(len(llm.calls)) for llm in llms)
    print(f"spend: ${usd:.3f} of ${BUDGET_USD:.3f}, in {call_counts} calls (default + fallback model)")
    print(f"budget exhausted: {'yes' if any('budget' in text for text in slack.get_texts()) else 'no'}")
    print(f"responses: {dict(target.reader.outcomes)}")
    print(f"events: {count_events(target.run_command)}")
    return targets_met


def run_benchmark(options):
    rng, target = random.Random(options.seed), WorkerPoolTarget() if options.workers else LocalTarget()
    problems = generate_problems(options.problems, target.hosts, rng, has_webhooks=target.has_webhooks)
    with contextlib.ExitStack() as stack:
        work_directory = stack.enter_context(create_temporary_home()).path
        work_directory.chmod(0o711)  # PostgreSQL runs as a separate user
        disk = stack.enter_context(TmpfsDisk(work_directory / "disk"))
        slack, pager = map(stack.enter_context, (RecordingSlack(problems), FakeSlack()))
        llm, fallback_llm, free_llm = map(
            stack.enter_context, (BillingAnthropic(1, 5), BillingOpenAi(0.25, 2), FakeAnthropic(key=None))
        )
        free_llm.default_reply = build_llm_reply
        sources = ProblemSources(work_directory, problems, stack.enter_context(GaugeExporter()))
        env, postgres = {"ANTHROPIC_API_KEY": llm.key}, None
        if options.postgres or options.workers:
            with patch.object(tempfile, "tempdir", str(disk.path)):
                postgres = stack.enter_context(PostgresServer())
            env["PULSE_DATABASE_URL"] = postgres.create_database()
        toml = (
            f'[brain]\nbase_url = "{llm.url}"\nmonthly_budget_usd = {BUDGET_USD}\ntimeout = "25s"\n'
            f'fallbacks = ["gpt"]\npurposes = {{ heartbeat = "free" }}\n{llm.format_prices()}'
            f'[brain.models.free]\nmodel = "{MODELS[0]}"\nbase_url = "{free_llm.url}"\n'
            "input_usd_per_mtok = 0\noutput_usd_per_mtok = 0\n"
            + slack.to_toml(allowed_users=[slack.user])
            + format_features(
                fallback_llm,
                pager,
                heartbeat_interval=target.heartbeat_interval,
                model_keys=fallback_llm.format_prices(),
            )
            + sources.to_toml(target.check_interval)
        )
        stack.enter_context(target.run_pulse(work_directory, disk.path, toml, env, sources))
        try:
            outcomes = run_faults(FaultInjector(target, slack, llm, disk, postgres), sources, problems, rng)
            with contextlib.suppress(AssertionError):  # the report lists the problems that did not escalate
                wait_until(lambda: not list_unescalated(problems, pager), ESCALATION_TIMEOUT_S)
        finally:
            if options.transcript:
                options.transcript.write_text("\n\n".join([target.read_output(), *slack.get_texts()]))
        return print_report(outcomes, problems, target, slack, pager, (llm, fallback_llm))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="run `pulse up` on PostgreSQL, not SQLite")
    parser.add_argument("--workers", action="store_true", help="run two workers on PostgreSQL instead")
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transcript", type=Path, help="a file for Pulse's output and the posts")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:  # a private mount namespace removes the tmpfs when the run ends
        os.execvp("unshare", ["unshare", "--mount", sys.executable, *sys.argv, "--unshared"])
    sys.exit(0 if run_benchmark(options) else "A target was missed.")


if __name__ == "__main__":
    main()

"""Simulate a seeded month on a fake clock, and count the LLM calls needed to report every failure.

The readings are synthetic. The recorder, triage, diagnoses, budget, digests and outbox are production code.
Calls and messages are counted at the fake Anthropic and Slack servers.
"""

import argparse
import math
import random
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, product

import time_machine
from benchmark_harness import FakeAnthropic, FakeSlack, create_temporary_home, format_http_checks

from fakes.anthropic import DIAGNOSIS, build_tool_reply
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.store.brain import calls
from prefect_pulse.tasks.brain.diagnosis import list_pending_requests, run_diagnosis
from prefect_pulse.tasks.monitor.probe import evaluate_conditions
from prefect_pulse.tasks.monitor.recorder import IncidentRecorder
from prefect_pulse.tasks.notifications.sender import NotificationSender
from prefect_pulse.tasks.runtime.context import Runtime
from prefect_pulse.tasks.schedules.digest import DEPLOYMENTS, run_digest
from prefect_pulse.tasks.triage import run_triage

START = datetime(2027, 4, 1, tzinfo=UTC)
HEALTHY = Reading(status=Status.OK, message="status 200")
CAUSES_PER_CHECK = 2
CHANGE_OFFSETS_S = (0, 10, 20, 35, 50)
"""Offsets of the first probe, the two confirming probes, and the end of triage's batching window."""


@dataclass(frozen=True)
class FaultInterval:
    """An interval in which a check fails or warns. `label` is unique and appears in the reading's message."""

    check: str
    start: datetime
    end: datetime
    label: str
    reading: Reading


@dataclass(frozen=True)
class SimulationResult:
    notified_failure_count: int
    notified_warning_count: int
    call_count: int
    calls_by_purpose: dict[str, int]
    digest_states: Counter
    usd: float


def generate_intervals(seed, days, failure_count, cause_count):
    """Return the failure intervals and the warning intervals. Those of different checks may overlap."""
    rng, failures = random.Random(seed), []

    def sample_timestamp(earliest, length):
        return earliest + rng.randrange(length // MINUTE) * MINUTE

    causes = [*range(cause_count), *rng.choices(range(cause_count), k=failure_count - cause_count)]
    for index, cause in enumerate(causes):
        check, label = f"c{cause // CAUSES_PER_CHECK}", f"[failure {index}]"
        start = sample_timestamp(START, days * DAY - 2 * HOUR)
        while any(other.check == check and abs(other.start - start) < 3 * HOUR for other in failures):
            start = sample_timestamp(START, days * DAY - 2 * HOUR)
        cause_text = f"status {500 + cause}"
        reading = Reading(status=Status.CRITICAL, message=f"{cause_text} {label}", cause=cause_text)
        failures.append(
            FaultInterval(check, start, sample_timestamp(start + 3 * MINUTE, 90 * MINUTE), label, reading)
        )

    warnings = []
    for index, day in enumerate(range(0, days, 2)):
        start, label = sample_timestamp(START + day * DAY, DAY), f"[warning {index}]"
        reading = Reading(status=Status.WARN, message=f"slow {label}", cause=f"slow response {index}")
        warnings.append(
            FaultInterval(
                f"c{cause_count + index}", start, sample_timestamp(start + HOUR, 4 * DAY), label, reading
            )
        )
    return failures, warnings


def build_reply_function(tool_turns):
    """Return a reply function that makes `tool_turns` tool calls before it answers, if tools are offered."""

    def build_reply(body):
        needs_tool_call = body.get("tools") and len(body["messages"]) // 2 < tool_turns
        return build_tool_reply(("check_history", {"check": "c0"})) if needs_tool_call else DIAGNOSIS

    return build_reply


def run_pipeline(runtime, intervals, end):
    """Probe every check hourly and around each change, and run due digests. Count digest runs by state."""
    digest_parts = {
        timestamp: deployment.parameters["part"]
        for deployment in build_deployments(runtime.resolved).values()
        if deployment.name in DEPLOYMENTS.values()
        for schedule in deployment.schedules
        for timestamp in schedule.list_run_times(START, end)
    }
    changes = chain.from_iterable((interval.start, interval.end) for interval in intervals)
    timestamps = {change + seconds * SECOND for change in changes for seconds in CHANGE_OFFSETS_S}
    timestamps |= {START + hours * HOUR for hours in range((end - START) // HOUR)} | digest_parts.keys()
    recorder, sender, digest_states = IncidentRecorder(runtime), NotificationSender(runtime, "ops"), Counter()
    with time_machine.travel(START, tick=False) as clock:
        for now in sorted(timestamp for timestamp in timestamps if timestamp < end):
            clock.move_to(now)
            readings = {
                interval.check: interval.reading
                for interval in intervals
                if interval.start <= now < interval.end
            }
            checks = runtime.resolved.checks.items()
            recorder.record_results(
                [
                    evaluate_conditions(name, check, readings.get(name, HEALTHY), {}, now)
                    for name, check in checks
                ]
            )
            run_triage(runtime, now)
            for request_id in list_pending_requests(runtime):
                run_diagnosis(runtime, request_id)
            if now in digest_parts:
                recorder.flush_states()
                digest_states[run_digest(runtime, digest_parts[now]).state_name] += 1
            sender.send_next()
    return digest_states


def simulate_month(seed=1, days=30, failure_count=60, cause_count=20, tool_turns=1):
    failures, warnings = generate_intervals(seed, days, failure_count, cause_count)
    # Disable Slack's rate limit: it uses the real clock, on which the month lasts seconds.
    with create_temporary_home() as home, FakeAnthropic() as llm, FakeSlack(burst=math.inf) as slack:
        llm.default_reply = build_reply_function(tool_turns)
        brain = f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n'
        checks = format_http_checks("http://127.0.0.1:1", cause_count + len(warnings))
        home.config.write_text(f'timezone = "UTC"\n{brain}{slack.to_toml()}\n{checks}')
        runtime = Runtime(home)
        digest_states = run_pipeline(runtime, [*failures, *warnings], START + days * DAY)
        with runtime.store.read_transaction() as db:
            spend = calls.sum_by_purpose(db, START)
        runtime.store.close()
        posts = slack.get_texts()
        alerts = [text for text in posts if not text.startswith(("Morning briefing", "Evening summary"))]
        return SimulationResult(
            notified_failure_count=sum(
                any(interval.label in text for text in alerts) for interval in failures
            ),
            notified_warning_count=sum(
                any(interval.label in text for text in posts) for interval in warnings
            ),
            call_count=len(llm.calls),
            calls_by_purpose={purpose: usage.calls for purpose, usage in spend.items()},
            digest_states=digest_states,
            usd=sum(usage.usd for usage in spend.values()),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[1])
    parser.add_argument("--tool-turns", type=int, nargs="+", default=[0, 1], help="tool turns per diagnosis")
    options = parser.parse_args()
    days, failure_count, cause_count = 30, 60, 20
    print(
        f"{days} days, {failure_count} failures from {cause_count} causes, {days // 2} new warning causes\n"
    )
    print(f"{'Design':<44}{'Calls':>6}")
    print(f"{'A heartbeat every 30 minutes':<44}{days * 48:>6,}  by design")
    print(f"{'Pulse & Brain: each failure, 2 briefings':<44}{failure_count + 2 * days:>6,}  by design")
    for seed, turns in product(options.seed, options.tool_turns):
        result = simulate_month(seed, days, failure_count, cause_count, turns)
        breakdown = ", ".join(f"{count} {purpose}" for purpose, count in result.calls_by_purpose.items())
        design = f"Pulse, seed {seed}, tool turns per diagnosis: {turns}"
        print(
            f"{design:<44}{result.call_count:>6,}  measured ({breakdown}); "
            f"notified {result.notified_failure_count} of {failure_count} failures "
            f"and {result.notified_warning_count} warnings; "
            f"{result.digest_states['Sent']} of {result.digest_states.total()} digests sent; "
            f"${result.usd:.4f}"
        )


if __name__ == "__main__":
    main()

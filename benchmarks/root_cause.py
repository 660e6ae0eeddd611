"""Inject faults into a real nginx, application and PostgreSQL, and score what Pulse sends.

The LLM is a fake whose reply names no cause, so the figures measure the evidence. Pulse runs without a
Prefect server, so that several stacks fit on a small machine. Needs root, and Debian's nginx, postgresql,
prometheus, prometheus-alertmanager and prometheus-blackbox-exporter.
"""

import argparse
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from statistics import median

from benchmark_harness import (
    FakeAnthropic,
    FakeSlack,
    PulseProcess,
    create_temporary_home,
    find_free_port,
    wait_until,
)
from root_cause_faults import FAULTS, Fault
from root_cause_prometheus import run_prometheus_stack
from root_cause_stack import ShopStack

from prefect_pulse.store import Store, incidents

FAULT_INTERVALS = 3.2
"""How long a fault lasts: enough for the Prometheus stack to notify, and for Pulse to repeat itself."""


@dataclass
class FaultResult:
    fault: Fault
    first_texts: list[str]
    """The first notification of each outage, as it was posted."""
    first_prompts: list[str]
    notification_count: int
    call_count: int
    is_misdiagnosed: bool
    pulse_s: float | None
    prometheus_s: float | None

    def count_causes(self, texts):
        return sum(any(re.search(cause, text) for text in texts) for cause in self.fault.causes)


def run_faults(faults, options, seed):
    """Run `faults` one after another on one stack and one Pulse, which keeps its history between them."""
    with (
        tempfile.TemporaryDirectory(prefix="pulse-shop-") as directory,
        ShopStack(directory) as stack,
        FakeSlack() as slack,
        FakeAnthropic() as llm,
        create_temporary_home() as home,
    ):
        stack.start()
        checks = stack.format_checks().replace("type =", f'every = "{options.interval}s", type =')
        toml = f'[brain]\nbase_url = "{llm.url}"\nmonthly_budget_usd = 100\n{slack.to_toml()}{checks}'
        variables = {
            "ANTHROPIC_API_KEY": llm.key,
            "PREFECT_API_URL": f"http://127.0.0.1:{find_free_port()}/api",
        }
        pulse, generator = PulseProcess(home, toml, variables), random.Random(seed)
        stack.callback(pulse.close)
        with run_prometheus_stack(stack, options.interval) as prometheus_times:
            pulse.start(wait=False)
            time.sleep(options.interval / 2)
            results = []
            for fault in faults:
                time.sleep(generator.uniform(0, options.interval))
                results.append(run_fault(fault, stack, pulse, slack, llm, prometheus_times, options))
                print_result(results[-1], options.verbose)
            return results


def run_fault(fault, stack, pulse, slack, llm, prometheus_times, options):
    llm.default_reply = f"Reply number {FAULTS.index(fault)} of the fake."
    first_post, first_call, posted = len(slack.messages), len(llm.calls), {}

    def record_posts():
        for index, text in enumerate(slack.get_texts()[first_post:]):
            if "✅" not in text.partition("\n")[0] and "Pulse needs attention" not in text:
                posted.setdefault(index, (time.monotonic(), text))

    def is_resolved():
        record_posts()
        with store.read_transaction() as db:
            return not incidents.list_open(db)

    with fault.inject(stack, pulse):
        started_at = time.monotonic()
        while time.monotonic() - started_at < FAULT_INTERVALS * options.interval + 15:
            record_posts()
            time.sleep(0.2)
    store = Store(pulse.home.database)
    with suppress(AssertionError):
        time.sleep(options.interval + 5)  # errors that were logged during the repair belong to this fault
        wait_until(is_resolved, 4 * options.interval + 30)
    store.close()
    times, texts = zip(*posted.values(), strict=True) if posted else ((), ())
    replies = re.findall(r"Reply number \d+ of the fake\.", "\n".join(slack.get_texts()[first_post:]))
    prompts = [json.dumps(call["messages"], ensure_ascii=False) for call in llm.calls[first_call:]]
    return FaultResult(
        fault,
        list(texts[: len(fault.causes)]),
        [prompt.replace("\\\\", "").replace("\\n", "\n") for prompt in prompts[: len(fault.causes)]],
        len(texts),
        len(prompts),
        any(reply != llm.default_reply for reply in replies),
        times[0] - started_at if times else None,
        next((at - started_at for at in prometheus_times if at > started_at), None),
    )


def print_result(result, verbose):
    in_notification, in_prompt = map(result.count_causes, (result.first_texts, result.first_prompts))
    seconds = " against ".join(
        f"{value:.0f} s" if value else "none" for value in (result.pulse_s, result.prometheus_s)
    )
    title = result.first_texts[0].partition("\n")[0][:110] if result.first_texts else "NOT NOTIFIED"
    print(
        f"{result.fault.name}: cause in notification {in_notification}, in prompt {in_prompt};"
        f" {result.notification_count} notifications, {result.call_count} calls; {seconds}\n    {title}",
        *(f"\n{text}" for text in result.first_texts if verbose),
        flush=True,
    )


def print_summary(label, results):
    outage_count = sum(len(result.fault.causes) for result in results)
    titles = [
        result.count_causes([text.partition("\n")[0] for text in result.first_texts]) for result in results
    ]
    notified = sum(result.count_causes(result.first_texts) for result in results)
    prompted = sum(result.count_causes(result.first_prompts) for result in results)
    print(f"\n{label}: {len(results)} faults, {outage_count} outages")
    print(f"  true cause in the first notification: {notified}/{outage_count}; in its title: {sum(titles)}")
    print(f"  true cause in the first prompt: {prompted}/{outage_count}")
    notification_count = sum(result.notification_count for result in results)
    print(f"  notifications per outage: {notification_count / outage_count:.2f}")
    print(f"  LLM calls per outage: {sum(result.call_count for result in results) / outage_count:.2f}")
    print(f"  diagnosis reused for another cause: {sum(result.is_misdiagnosed for result in results)}")
    print(f"  never notified: {sum(not result.pulse_s for result in results)}", end="; ")
    print(f"by the Prometheus stack: {sum(not result.prometheus_s for result in results)}")
    if both := [result for result in results if result.pulse_s and result.prometheus_s]:
        own_s, other_s = median(item.pulse_s for item in both), median(item.prometheus_s for item in both)
        print(f"  median time to notify, where both did: {own_s:.0f} s against {other_s:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", type=int, default=60, help="seconds between probes, at least 10")
    parser.add_argument("--jobs", type=int, default=1, help="stacks that run side by side")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="names of faults")
    parser.add_argument("--verbose", action="store_true", help="print each first notification")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if not options.only or fault.name in options.only]
    random.Random(options.seed).shuffle(faults)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = pool.map(
            lambda job: run_faults(faults[job :: options.jobs], options, f"{options.seed}/{job}"),
            range(options.jobs),
        )
        results = list(chain.from_iterable(runs))
    for label, is_held_out in (("Development set", False), ("Written after the ranking", True)):
        if selected := [result for result in results if result.fault.is_held_out is is_held_out]:
            print_summary(label, selected)


if __name__ == "__main__":
    main()

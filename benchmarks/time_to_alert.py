"""Measure the time from an outage to its Slack notification, against a rule of three consecutive failures.

Both monitor the same servers in the same run, every 60 s. Outages start at even offsets within the minute.
Each has its own server, because checks that share a port would join one incident.
"""

import argparse
import statistics
import threading
import time
from contextlib import ExitStack

import httpx
from benchmark_harness import (
    FakeAnthropic,
    FakeServer,
    FakeSlack,
    PulseProcess,
    Response,
    create_temporary_home,
    wait_until,
)
from fault_environment import extract_alert_text

INTERVAL_S = 60


def run_three_failure_rule(urls, notified_at, stop):
    streaks, due = [0] * len(urls), time.monotonic()
    with httpx.Client() as client:
        while not stop.wait(due - time.monotonic()):
            due += INTERVAL_S
            for index, url in enumerate(urls):
                streaks[index] = 0 if client.get(url).is_success else streaks[index] + 1
                if streaks[index] == 3:
                    notified_at[index] = time.monotonic()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outages", type=int, default=12)
    parser.add_argument("--model-seconds", type=float, default=4, help="response time of the LLM")
    options = parser.parse_args()
    failed_at, pulse_notified_at, rule_notified_at, stop = {}, {}, {}, threading.Event()

    def handle_request(request):
        return Response("", 503 if int(request.path[1:]) in failed_at else 200)

    def record_notifications():
        for index in failed_at.keys() - pulse_notified_at.keys():
            if any(f"c{index} is failing" in extract_alert_text(post) for post in slack.messages):
                pulse_notified_at[index] = time.monotonic()

    with ExitStack() as stack:
        slack, llm, home = map(stack.enter_context, (FakeSlack(), FakeAnthropic(), create_temporary_home()))
        urls = [
            f"{stack.enter_context(FakeServer(handle_request)).url}/{index}"
            for index in range(options.outages)
        ]
        llm.default_reply = lambda _: time.sleep(options.model_seconds) or "The server answers 503."
        checks = "".join(
            f'[checks.c{index}]\ntype = "http"\nurl = "{url}"\nevery = "{INTERVAL_S}s"\n'
            for index, url in enumerate(urls)
        )
        toml = f'[brain]\nbase_url = "{llm.url}"\n{slack.to_toml()}{checks}'
        with PulseProcess(home, toml, {"ANTHROPIC_API_KEY": llm.key}):
            threading.Thread(target=run_three_failure_rule, args=(urls, rule_notified_at, stop)).start()
            due = time.monotonic() + INTERVAL_S / options.outages / 2
            for index in range(options.outages):
                wait_until(lambda due=due: record_notifications() or time.monotonic() >= due, 200)
                failed_at[index] = time.monotonic()
                due += INTERVAL_S * (1 + 1 / options.outages)
            wait_until(
                lambda: (
                    record_notifications()
                    or len(pulse_notified_at) == len(rule_notified_at) == len(failed_at)
                ),
                300,
            )
            stop.set()

    means = []
    for name, notified_at in (
        ("Pulse, with a diagnosis", pulse_notified_at),
        ("three consecutive failures", rule_notified_at),
    ):
        delays = [notified_at[index] - failed_at[index] for index in failed_at]
        means.append(statistics.mean(delays))
        print(f"{name}: mean {means[-1]:.0f} s, from {min(delays):.0f} to {max(delays):.0f} s")
    print(f"LLM calls: {len(llm.calls)}; posts: {len(slack.messages)}")
    print(f"ratio: {means[1] / means[0]:.1f}x")


if __name__ == "__main__":
    main()

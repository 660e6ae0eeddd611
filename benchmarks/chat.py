"""Measure the latency from a chat command or button press to the reply, and memory with chat enabled."""

import argparse
import statistics
import time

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
from footprint import format_memory

from fakes.telegram import FakeTelegram

TARGET_S = 1.0
SEND_INTERVAL_S = 1.1
"""A conversation accepts one post per second, so a shorter interval would measure the rate limit."""
COMMANDS = ("status", "why c0", "cost", "ack c0", "snooze c0 2h", "pause upkeep", "resume upkeep")
BUTTONS = ("Acknowledge", "Snooze 1 h")


def measure_latency(service, send, *arguments):
    time.sleep(SEND_INTERVAL_S)
    message_count, start_time = len(service.messages), time.monotonic()
    send(*arguments)
    while len(service.messages) == message_count:
        assert time.monotonic() - start_time < 30, f"timed out waiting for a reply to {arguments[0]}"
        time.sleep(0.002)
    return time.monotonic() - start_time


def print_latencies(label, latencies):
    median, maximum = statistics.median(latencies), max(latencies)
    print(
        f"{label}: median {median:.3f} s, max {maximum:.3f} s of {len(latencies)} "
        f"({maximum / TARGET_S:.0%} of the {TARGET_S:.0f} s target)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checks", type=int, default=100)
    options = parser.parse_args()
    failing_paths = set()
    web_server = FakeServer(lambda request: Response("", 503 if request.path in failing_paths else 200))

    with (
        web_server,
        FakeSlack() as slack,
        FakeTelegram() as telegram,
        FakeAnthropic() as llm,
        create_temporary_home() as home,
    ):
        services = {"Slack": slack, "Telegram": telegram}
        channels = "".join(
            f'{service.to_toml(allowed_users=[service.user])}checks = ["*"]\n'
            for service in services.values()
        )
        checks = format_http_checks(web_server.url, options.checks).replace('/0"\n', '/0"\nevery = "2s"\n')
        toml = f'[brain]\nbase_url = "{llm.url}"\n{channels}{checks}'
        with PulseProcess(home, toml, {"ANTHROPIC_API_KEY": llm.key}) as pulse:
            wait_until(lambda: slack.connected and telegram.connected)
            time.sleep(10)
            print(f"idle, with both chats connected: {format_memory(pulse)}")
            failing_paths.add("/0")
            wait_until(lambda: slack.messages and telegram.messages and llm.calls, 120)
            calls_before = len(llm.calls)
            for name, service in services.items():
                alert = service.messages[0]
                command_latencies = [
                    measure_latency(service, service.send_message, f"@pulse {command}")
                    for command in COMMANDS * options.rounds
                ]
                print_latencies(f"{name}, command", command_latencies)
                button_latencies = [
                    measure_latency(service, service.simulate_press, label, alert)
                    for label in BUTTONS * options.rounds
                ]
                print_latencies(f"{name}, button", button_latencies)
            print(f"LLM calls for these replies: {len(llm.calls) - calls_before}")


if __name__ == "__main__":
    main()

"""Measure the memory, threads and open files of `pulse up` over an hour at ten times the usual load.

The load is 1,000 HTTP checks a minute, 200 log lines and a ping a second, and a page and an MCP call every
2 s. Each minute adds an outage, a recovery, a new log pattern, 30 saved files, a chat command, an approved
action, a `pulse notify` and two heartbeats. Every five minutes, a metric spikes and the default model fails.
"""

import argparse
import random
import string
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil
from benchmark_harness import (
    FakeAnthropic,
    FakeServer,
    FakeSlack,
    PulseProcess,
    Response,
    create_temporary_home,
    format_http_checks,
)
from feature_load import (
    GaugeExporter,
    WebReader,
    approve_latest_action,
    build_llm_reply,
    count_events,
    format_features,
)

from fakes.anthropic import build_error_response
from fakes.openai import FakeOpenAi

CHECK_COUNT, LINES_PER_SECOND, PING_TOKEN = 1000, 200, "soak-ping-token"
EXTRA_CONFIG = """
[checks.app]
type = "log"
path = "app.log"
every = "5s"
[checks.job]
type = "ping"
every = "1m"
token = "{ping_token}"
[modules.inbox]
watch_directories = ["{inbox}"]
relevant_extensions = [".pdf"]
"""


class SoakLoad:
    """Starts `pulse up` and the fake servers on `stack`, and generates the load."""

    def __init__(self, stack):
        self._rng, self._failing_paths = random.Random(0), deque(maxlen=2)
        web_server = FakeServer(
            lambda request: Response("", 503 if request.path in self._failing_paths else 200)
        )
        web_server.requests = deque(maxlen=1)
        stack.enter_context(web_server)
        self.slack, self.pager, self.llm, self.fallback_llm, self._exporter = map(
            stack.enter_context, (FakeSlack(), FakeSlack(), FakeAnthropic(), FakeOpenAi(), GaugeExporter())
        )
        self.llm.default_reply = build_llm_reply
        home, self._inbox = (stack.enter_context(create_temporary_home()) for _ in range(2))
        toml = (
            f'[brain]\nbase_url = "{self.llm.url}"\nmonthly_budget_usd = 500\nfallbacks = ["gpt"]\n'
            + self.slack.to_toml(allowed_users=[self.slack.user])
            + format_features(self.fallback_llm, self.pager)
            + self._exporter.to_toml()
            + format_http_checks(web_server.url, CHECK_COUNT)
            + EXTRA_CONFIG.format(inbox=self._inbox.path, ping_token=PING_TOKEN)
        )
        self._log = stack.enter_context((home.path / "app.log").open("w", buffering=1))
        self.pulse = stack.enter_context(PulseProcess(home, toml, {"ANTHROPIC_API_KEY": self.llm.key}))
        self.reader = stack.enter_context(WebReader(home, self.pulse.web_port, interval_s=2))
        self._client = stack.enter_context(httpx.Client(timeout=30, trust_env=False))
        self._executor = stack.enter_context(ThreadPoolExecutor())

    def generate_load(self, second):
        now = f"{datetime.now(UTC):%F %T}"
        self._log.write(f"{now} INFO served request {second}\n" * LINES_PER_SECOND)
        self._executor.submit(self._client.post, f"http://127.0.0.1:{self.pulse.web_port}/ping/{PING_TOKEN}")
        if second % 2:
            extension = self._rng.choice([".pdf", ".txt", ".jpg"])
            (self._inbox.path / f"{self._generate_words()}{extension}").write_text("text")
        if second % 60 == 1:
            self._failing_paths.append(f"/{self._rng.randrange(CHECK_COUNT)}")
            self._log.write(f"{now} ERROR {self._generate_words()}\n")
            self.slack.send_message("@pulse status")
        if second % 60 == 30:
            approve_latest_action(self.slack)
            self._executor.submit(self.pulse.run_command, "notify", f"Backup {second} finished")
        if second % 300 == 180:
            self._exporter.trigger_spike()
        is_llm_failing = 180 <= second % 300 < 240
        self.llm.default_reply = build_error_response(529) if is_llm_failing else build_llm_reply

    def _generate_words(self):
        return " ".join("".join(self._rng.choices(string.ascii_lowercase, k=7)) for _ in range(4))


def format_resources(process):
    memory = process.memory_full_info()
    return f"{memory.rss >> 20:6}{memory.pss >> 20:6}{process.num_threads():9}{process.num_fds():7}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--transcript", type=Path, help="a file for Pulse's output and the posts")
    options = parser.parse_args()
    with ExitStack() as stack:
        load = SoakLoad(stack)
        pulse, start_time = load.pulse, time.monotonic()
        processes = psutil.Process(pulse.process.pid), pulse.server  # sampling fails if either one exits
        print(f"{'':6}{'Pulse (memory in MB)':>28}{'the Prefect server':>28}")
        print(f"minute{'   RSS   PSS  threads  files' * 2}  messages")
        for second in range(1, options.minutes * 60 + 1):
            time.sleep(max(start_time + second - time.monotonic(), 0))
            load.generate_load(second)
            if second % 60 == 0:
                resources = "".join(map(format_resources, processes))
                print(f"{second // 60:6}{resources}{len(load.slack.messages):10}", flush=True)
                if options.transcript:
                    options.transcript.write_text("\n\n".join([pulse.output, *load.slack.get_texts()]))
        print(f"{len(load.llm.calls)} calls to the default model, {len(load.fallback_llm.calls)} to `gpt`")
        print(f"{len(load.pager.messages)} escalation posts, {pulse.output.count('Traceback')} tracebacks")
        print(f"responses: {dict(load.reader.outcomes)}")
        print(f"events: {count_events(pulse.run_command)}")


if __name__ == "__main__":
    main()

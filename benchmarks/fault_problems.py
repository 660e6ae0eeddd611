"""The fault benchmark's problems, and the sources that trigger them."""

import contextlib
import queue
import string
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
from feature_load import METRIC_CHECK

LOG_COUNT, PATTERNS_PER_LOG = 20, 5
"""Few enough patterns per log that its rate limit suppresses none."""
CHECKS_PER_SERVICE = 4
MESSAGE_EXIT_CODES = (0, 3)
"""The exit codes with which `pulse notify` reports that it stored the message."""


@dataclass
class Problem:
    kind: str
    host: str
    name: str
    """The name of the check or alert."""
    expected_text: str
    """The text that a post must contain to count as a notification of this problem."""
    service: str = ""
    triggered_at: float | None = None
    notified_at: float | None = None
    is_notified_by_edit: bool = False


def generate_problems(problem_count, hosts, rng, *, has_webhooks):
    """Return `problem_count` problems, of which the last is an anomaly.

    A tenth each are log patterns, failed pings and missing files that share a service, and 1% are plain
    messages. The rest are unrelated missing files or webhook alerts.
    """
    problems, tenth = [], problem_count // 10
    for index in range(problem_count - 1):
        host = hosts[index % len(hosts)]
        name, text = f"{host}-{index:04}", " ".join(_generate_word(rng) for _ in range(3))
        if index < min(tenth, LOG_COUNT * PATTERNS_PER_LOG):
            problems.append(Problem("log", host, f"{host}-log{index % LOG_COUNT}", text))
        elif index < 2 * tenth:
            problems.append(Problem("ping", host, name, f"{name} is failing"))
        elif index < 3 * tenth:
            service = f"service{index // CHECKS_PER_SERVICE}"
            problems.append(Problem("file", host, name, f"{name} is failing", service))
        elif index % 70 == 0:
            problems.append(Problem("message", host, name, text))
        else:
            kind = "webhook" if has_webhooks and index % 3 else "file"
            problems.append(Problem(kind, host, name, f"{name} is failing"))
    rng.shuffle(problems)
    return [*problems, Problem("anomaly", hosts[0], METRIC_CHECK, f"{METRIC_CHECK} is failing")]


def _generate_word(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=7))


class ProblemSources:
    """Triggers problems. Like Alertmanager and `curl --retry`, a sender retries until Pulse accepts."""

    def __init__(self, directory, problems, exporter):
        self._directory, self.exporter = directory, exporter
        self._unsent = {kind: queue.SimpleQueue() for kind in ("webhook", "ping", "message")}
        self.checks = {
            problem.name: problem for problem in problems if problem.kind in ("file", "log", "ping")
        }
        for name in self.checks:
            (directory / name).touch()

    def to_toml(self, check_interval):
        tables = [self.exporter.to_toml()]
        for name, problem in self.checks.items():
            tables.append(f'[checks.{name}]\ntype = "{problem.kind}"\n')
            if problem.kind == "ping":
                tables.append(f'every = "1d"\ntoken = "{_build_ping_token(name)}"\nseverity = "critical"\n')
            else:
                tables.append(f'path = "{self._directory / name}"\nevery = "{check_interval}"\n')
            if problem.service:
                tables.append(f'service = "{problem.service}"\n')
        return "".join(tables)

    def start_webhook_sender(self, url, token):
        client = httpx.Client(headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        self._start_sender(
            "webhook",
            lambda problem: client.post(url, json={"name": problem.name, "message": "it is down"}).is_success,
        )

    def start_ping_sender(self, web_port):
        client = httpx.Client(base_url=f"http://127.0.0.1:{web_port}", trust_env=False)
        self._start_sender(
            "ping", lambda problem: client.post(f"/ping/{_build_ping_token(problem.name)}/fail").is_success
        )

    def start_message_sender(self, run_command):
        def run_notify(problem):
            result = run_command("notify", problem.expected_text, "--title=Message", f"--key={problem.name}")
            return result.returncode in MESSAGE_EXIT_CODES

        self._start_sender("message", run_notify)

    def trigger_problem(self, problem):
        problem.triggered_at = time.monotonic()
        if problem.kind in self._unsent:
            self._unsent[problem.kind].put(problem)
        elif problem.kind == "anomaly":
            self.exporter.trigger_spike(scrape_count=1_000_000)
        elif problem.kind == "file":
            (self._directory / problem.name).unlink()
        else:
            with (self._directory / problem.name).open("a") as log:
                print(f"{datetime.now(UTC):%F %T} ERROR {problem.expected_text}", file=log)

    def _start_sender(self, kind, send_problem):
        def try_send(problem):
            with contextlib.suppress(httpx.TransportError):
                return send_problem(problem)

        def send_queued():
            while problem := self._unsent[kind].get():
                while not try_send(problem):
                    time.sleep(1)

        threading.Thread(target=send_queued, daemon=True).start()


def _build_ping_token(name):
    """Return a token that does not contain `name`, because Pulse masks tokens."""
    return name.encode().hex()

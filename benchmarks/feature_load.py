"""Shared by the fault benchmark and the soak: the configuration and the clients of the optional features."""

import itertools
import json
import threading
from collections import Counter, deque

import httpx
from benchmark_harness import FakeServer, Response

from fakes.anthropic import DIAGNOSIS, build_tool_reply
from fakes.openai import MODEL
from prefect_pulse.models.common.token_files import ensure_token
from prefect_pulse.web.logins import MCP_TOKEN_FILE, load_logins

ACTION = "restart"
METRIC_CHECK = "queue"
PAGES = ("/", f"/checks/{METRIC_CHECK}", "/incidents", "/?q=1")
MCP_CALLS = (
    ("get_status", {}),
    ("list_incidents", {}),
    ("get_metric_history", {"check": METRIC_CHECK}),
    ("list_events", {}),
)


def format_features(fallback_llm, pager, *, heartbeat_interval="30s", model_keys=""):
    """Return the TOML of a fallback model named `gpt`, an escalation channel, an action and a heartbeat."""
    return (
        f'[brain.models.gpt]\napi = "openai"\nmodel = "{MODEL}"\nbase_url = "{fallback_llm.url}/v1"\n'
        f'api_key = "{fallback_llm.key}"\n{model_keys}'
        f'{pager.to_toml("pager")}escalate_after = "30s"\n'
        f'[actions.{ACTION}]\ncommand = ["true"]\nchecks = ["*"]\nrecovery_timeout = "20s"\n'
        f'[heartbeat]\nevery = "{heartbeat_interval}"\nauto_gate = true\n'
        '[tools.quote]\ncommand = ["echo", "100"]\ndescription = "The latest price."\n'
    )


def build_llm_reply(body):
    """Reply to a heartbeat with a tool call, which `auto_gate` replays, and to all else with a diagnosis."""
    if "HEARTBEAT_OK" not in str(body):
        return DIAGNOSIS
    return build_tool_reply(("quote", {})) if len(body["messages"]) == 1 else "STATUS: HEARTBEAT_OK"


def approve_latest_action(slack):
    for post in reversed(slack.messages):
        if labels := [label for label in slack.get_button_labels(post) if ACTION in label]:
            slack.simulate_press(labels[0], post)
            return


def count_events(run_command):
    """Return the number of stored events of each type."""
    lines = run_command("events", "--json", "--last=1000000").stdout.splitlines()
    return dict(sorted(Counter(json.loads(line)["type"] for line in lines).items()))


class GaugeExporter(FakeServer):
    """Serves a gauge to a check that alerts on its anomalies."""

    def __init__(self):
        super().__init__()
        self.requests, self.scrape_count = deque(maxlen=1), 0
        self._spike_value, self._spike_scrape_count = 100, 0

    def to_toml(self):
        return (
            f'[checks.{METRIC_CHECK}]\ntype = "prometheus"\nurl = "{self.url}/metrics"\n'
            'metric = "queue_depth"\nevery = "1s"\nalert_on_anomaly = true\n'
        )

    def trigger_spike(self, scrape_count=10):
        """Double the last spike, because an anomaly widens the usual range."""
        self._spike_value, self._spike_scrape_count = 2 * self._spike_value, scrape_count

    def handle_request(self, request):
        self.scrape_count += 1
        value = self._spike_value if self._spike_scrape_count else 20 + self.scrape_count % 3
        self._spike_scrape_count = max(self._spike_scrape_count - 1, 0)
        return Response(f"queue_depth {value}\n")


class WebReader:
    """A context manager that requests a page and calls an MCP tool every `interval_s`."""

    def __init__(self, home, port, interval_s):
        self.outcomes = Counter()
        self._login = next(iter(load_logins(home).items()))
        self._mcp_headers = {
            "Authorization": f"Bearer {ensure_token(home, MCP_TOKEN_FILE)}",
            "Accept": "application/json, text/event-stream",
        }
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        self._interval_s, self._stopping = interval_s, threading.Event()
        self._thread = threading.Thread(target=self._poll_endpoints, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._client.close()

    def _poll_endpoints(self):
        for path, (name, arguments) in itertools.cycle(zip(PAGES, MCP_CALLS, strict=True)):
            if self._stopping.wait(self._interval_s):
                return
            call = {"name": name, "arguments": arguments}
            message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
            try:
                self.outcomes[f"page {self._client.get(path, auth=self._login).status_code}"] += 1
                response = self._client.post("/mcp", json=message, headers=self._mcp_headers)
            except httpx.TransportError as error:
                self.outcomes[type(error).__name__] += 1
                continue
            is_tool_error = response.is_success and '"isError":false' not in response.text
            self.outcomes[f"MCP {'error' if is_tool_error else response.status_code}"] += 1

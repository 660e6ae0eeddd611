"""Count the LLM calls of a month of 30-minute heartbeats, with and without `auto_gate`, on a fake clock.

The flow, the gate, the tools, the budget and the outbox are production code. The LLM is a script on the fake
Anthropic server: it requests two quotes, and reports each value that it has not received before.
A change is missed if the first heartbeat after it queues no notification with the new value.
"""

import argparse
import json
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import time_machine
from benchmark_harness import FakeAnthropic, FakeServer, Response, create_temporary_home, format_http_checks

from fakes.anthropic import build_tool_reply
from prefect_pulse.flows import RunContext, current_run_context
from prefect_pulse.flows.heartbeat import heartbeat
from prefect_pulse.models.common.times import DAY, MINUTE
from prefect_pulse.tasks.runtime.context import Runtime

START = datetime(2027, 4, 1, tzinfo=UTC)
INTERVAL = 30 * MINUTE
RUNS_PER_DAY = DAY // INTERVAL
CHANGES_PER_DAY = 2
SYMBOLS = ("BTC", "ETH")
TOOL_MODULE = """
import json
from pathlib import Path

def read_quote(symbol: str) -> str:
    quotes = json.loads(Path(__file__).with_name("quotes.json").read_text())
    return f"[{symbol} {quotes[symbol]}]"
"""


@dataclass(frozen=True)
class MonthResult:
    call_count: int
    notification_count: int
    change_count: int
    missed_count: int
    cpu_time_s: float


class HealthyServer(FakeServer):
    def handle_request(self, request):
        return Response("ok")


def build_scripted_llm():
    """Return a reply function that reports each quote once."""
    reported = set()

    def build_reply(body):
        if len(body["messages"]) == 1:
            return build_tool_reply(*(("quote", {"symbol": symbol}) for symbol in SYMBOLS))
        quotes = {block["content"] for block in body["messages"][-1]["content"]}
        new_quotes = sorted(quotes - reported)
        reported.update(quotes)
        if not new_quotes:
            return "STATUS: HEARTBEAT_OK\nREASON: No move."
        return f"STATUS: CHAT_YES\nREASON: A price moved.\nCONTENT: {' '.join(new_quotes)}"

    return build_reply


def simulate_month(seed, days, *, auto_gate):
    rng = random.Random(seed)
    changes = {
        day * RUNS_PER_DAY + index: rng.choice(SYMBOLS)
        for day in range(days)
        for index in rng.sample(range(RUNS_PER_DAY), CHANGES_PER_DAY)
    }
    with create_temporary_home() as home, FakeAnthropic() as model, HealthyServer() as server:
        model.default_reply = build_scripted_llm()
        quotes_file, module = home.path / "quotes.json", f"market_{seed}_{auto_gate}"
        (home.path / f"{module}.py").write_text(TOOL_MODULE)
        home.config.write_text(
            f'timezone = "UTC"\n{format_http_checks(server.url, 1)}'
            f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n'
            "monthly_budget_usd = 1000\nmax_calls_per_day = 1000\n"
            f"[heartbeat]\nauto_gate = {json.dumps(auto_gate)}\n"
            f'[tools.quote]\nfunction = "{module}:read_quote"\n'
        )
        runtime, quotes, texts = Runtime(home).set_current(), dict.fromkeys(SYMBOLS, 0), []
        started_at = time.process_time()
        with (
            time_machine.travel(START, tick=False) as clock,
            current_run_context.set(RunContext(scheduled=True)),
        ):
            for index in range(days * RUNS_PER_DAY):
                clock.move_to(START + index * INTERVAL)
                if index in changes:
                    quotes[changes[index]] = index + 1
                quotes_file.write_text(json.dumps(quotes))
                result = heartbeat.fn()
                texts.append(result.data["text"] if result.event_type == "heartbeat.done" else "")
        runtime.store.close()
        missed_count = sum(f"[{symbol} {index + 1}]" not in texts[index] for index, symbol in changes.items())
        cpu_time_s = time.process_time() - started_at
        return MonthResult(len(model.calls), sum(map(bool, texts)), len(changes), missed_count, cpu_time_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    ungated, gated = (simulate_month(options.seed, options.days, auto_gate=flag) for flag in (False, True))
    for label, result in (("no gate", ungated), ("auto_gate", gated)):
        print(
            f"{label}: {result.call_count:,} LLM calls, {result.notification_count} notifications, "
            f"{result.missed_count} of {result.change_count} changes missed, {result.cpu_time_s:.0f} s of CPU"
        )
    print(f"{ungated.call_count / gated.call_count:.1f}x fewer LLM calls (target: 5x, and no change missed)")


if __name__ == "__main__":
    main()

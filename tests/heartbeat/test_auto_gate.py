import json
from datetime import timedelta

import pytest
from heartbeat_harness import OK_REPLY, build_notify_reply, open_harness

from fakes.anthropic import build_error_response, build_text_reply, build_tool_reply
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import HOUR, MINUTE, get_utc_now
from prefect_pulse.models.incidents.incident import CheckState
from prefect_pulse.models.metrics.history import Rollup, Sample
from prefect_pulse.models.notifications.notification import NotificationState
from prefect_pulse.store.brain.state import OUTAGE
from prefect_pulse.store.checks import states
from prefect_pulse.store.heartbeat import LAST_RESPONSE_TIME
from prefect_pulse.store.metrics import history
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain import check_tools, query_tools
from prefect_pulse.tasks.brain.history_normalization import (
    build_normalizer,
    normalize_check_history,
    normalize_metric_history,
)
from prefect_pulse.tasks.heartbeat import tool_recorder
from prefect_pulse.tasks.operations.why import explain_name

TOOLS = """
[tools.quote]
function = "auto_gate_market:read_quote"
[tools.news]
function = "auto_gate_market:pop_news"
"""
AUTO_GATED = f"[heartbeat]\nauto_gate = true\n{TOOLS}"
MODULE = """
import json, os, time
from pathlib import Path

def read_quote(symbol: str) -> str:
    quotes = json.loads(Path(os.environ["PULSE_HOME"], "quotes.json").read_text())
    time.sleep(quotes.get("delay_s", 0))
    return str(quotes[symbol])

def pop_news() -> str:
    file = Path(os.environ["PULSE_HOME"], "news.txt")
    text = file.read_text()
    file.write_text("")
    return text
"""


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        harness.write_file("auto_gate_market.py", MODULE)
        write_quotes(harness)
        harness.configure_heartbeat(AUTO_GATED)
        yield harness


def write_quotes(harness, **quotes):
    harness.write_file("quotes.json", json.dumps({"BTC": 100, "ETH": 10} | quotes))


def run_with_quote(harness, reply=OK_REPLY, **options):
    return harness.run_heartbeat(build_tool_reply(("quote", {"symbol": "BTC"})), reply, **options)


def get_open_reason(harness):
    assert harness.run_heartbeat() == "ok"
    return harness.list_events()[-1].data["gate"]


def test_gate_replays_recorded_arguments_across_restarts(harness):
    assert run_with_quote(harness) == "ok"
    write_quotes(harness, ETH=11)
    harness.configure_heartbeat(AUTO_GATED)
    assert harness.run_heartbeat() == "unchanged" and len(harness.model.calls) == 2
    explanation = explain_name(harness.runtime, "heartbeat", get_utc_now(), deployments=["heartbeat"], last=1)
    assert "1 tool result (quote), the checks and the prompt are unchanged" in explanation.events[0].text
    write_quotes(harness, BTC=92)
    assert run_with_quote(harness) == "ok" and harness.tool_results == ["92"]
    assert harness.list_events()[-1].text.endswith("The gate was open: the result of quote changed.")
    assert [harness.run_heartbeat(), harness.run_heartbeat(scheduled=False)] == ["unchanged", "ok"]
    assert get_open_reason(harness) == "the last LLM run called no tool"


def test_change_during_llm_call_is_not_missed(harness):
    def change_quote(body):
        write_quotes(harness, BTC=92)
        return OK_REPLY

    run_with_quote(harness, change_quote)
    assert get_open_reason(harness) == "the result of quote changed"


def test_llm_receives_result_that_replay_consumed(harness):
    harness.write_file("news.txt", "")
    harness.run_heartbeat(build_tool_reply(("news", {})))
    harness.write_file("news.txt", "Exchange halts withdrawals")
    harness.run_heartbeat(build_tool_reply(("news", {})))
    assert harness.tool_results == ["Exchange halts withdrawals"]


@pytest.mark.parametrize(
    ("call", "reply", "expected"),
    [
        (("quote", {"symbol": "XRP"}), OK_REPLY, "the tool quote failed in the last LLM run"),
        (("quote", {"ticker": "BTC"}), OK_REPLY, "the last LLM run made an invalid tool call"),
        (("price", {}), OK_REPLY, "the last LLM run made an invalid tool call"),
        (None, build_text_reply(OK_REPLY, "max_tokens"), "the last LLM reply was incomplete"),
        (None, "STATUS: CHAT_YES", "the last LLM reply was incomplete"),
        (None, build_error_response(401), "the last LLM run did not finish"),
    ],
)
def test_gate_stays_open_after_faulty_run(harness, call, reply, expected):
    run_with_quote(harness)
    calls = filter(None, [("quote", {"symbol": "BTC"}), call])
    harness.run_heartbeat(build_tool_reply(*calls), reply, scheduled=False)
    with harness.runtime.store.write_transaction() as db:
        OUTAGE.delete(db)
    assert get_open_reason(harness) == expected


def test_replay_error_and_timeout_open_gate(harness, monkeypatch):
    run_with_quote(harness)
    harness.write_file("quotes.json", "")
    assert get_open_reason(harness) == "the tool quote failed"
    write_quotes(harness)
    run_with_quote(harness)
    write_quotes(harness, delay_s=5)
    monkeypatch.setattr(tool_recorder, "REPLAY_TIMEOUT", timedelta(seconds=0.05))
    assert get_open_reason(harness).startswith("the tool calls took longer than")


def test_changed_prompt_model_or_tool_definition_opens_gate(harness):
    harness.write_file("heartbeat.md", "Watch BTC.\n")
    run_with_quote(harness)
    harness.write_file("heartbeat.md", "\ufeffWatch BTC.\r\n<!-- a comment -->\r\n")
    assert harness.run_heartbeat() == "unchanged"
    harness.write_file("heartbeat.md", "Watch ETH.")
    assert get_open_reason(harness) == "the prompt changed"
    run_with_quote(harness)
    harness.configure_heartbeat(AUTO_GATED + 'description = "Headlines."')
    assert get_open_reason(harness) == "the definition of news changed"
    run_with_quote(harness)
    harness.configure_heartbeat(AUTO_GATED, brain='model = "claude-sonnet-5-6"')
    assert get_open_reason(harness) == "the LLM's settings changed"


def test_reply_of_fallback_model_leaves_gate_open(harness):
    connection = f'base_url = "{harness.model.url}"\napi_key = "{harness.model.key}"'
    fallback = f'fallbacks = ["other"]\n[brain.models.other]\nmodel = "claude-sonnet-5-6"\n{connection}'
    harness.configure_heartbeat(AUTO_GATED, brain=fallback)
    harness.model.queue_replies(build_text_reply("No.", "refusal"))
    assert run_with_quote(harness) == "ok"
    assert get_open_reason(harness) == "a fallback model wrote the last reply"


def test_check_status_opens_gate_and_drifting_value_does_not(harness):
    def save_reading(status, message):
        reading, now = Reading(status=status, message=message), get_utc_now()
        state = CheckState(name="disk", type="disk", every=60, reading=reading, checked_at=now, since=now)
        with harness.runtime.store.write_transaction() as db:
            states.save_states(db, [state])

    harness.configure_heartbeat(AUTO_GATED + '[checks.disk]\ntype = "disk"')
    save_reading("ok", "30% free")
    run_with_quote(harness)
    save_reading("ok", "29% free")
    assert harness.run_heartbeat() == "unchanged"
    save_reading("warn", "9% free")
    assert get_open_reason(harness) == "the state of disk changed"


@pytest.mark.parametrize(("hours", "expected"), [(5.9, "unchanged"), (6.1, "ok"), (-1, "ok")])
def test_gate_opens_after_default_max_age(harness, hours, expected):
    run_with_quote(harness)
    with harness.runtime.store.write_transaction() as db:
        LAST_RESPONSE_TIME.put(db, get_utc_now() - hours * HOUR)
    assert harness.run_heartbeat() == expected


def test_finding_is_repeated_only_if_its_notification_failed(harness):
    finding = build_notify_reply("BTC is at its stop-loss.")
    assert [run_with_quote(harness, finding), harness.run_heartbeat()] == ["done", "unchanged"]
    assert run_with_quote(harness, finding, scheduled=False) == "duplicate"
    with harness.runtime.store.write_transaction() as db:
        outbox.save_progress(db, outbox.list_pending(db)[0], state=NotificationState.FAILED)
    assert run_with_quote(harness, finding) == "done"
    assert harness.list_events()[-1].data["gate"] == "a notification was not delivered"
    assert len(harness.deliver_messages()) == 1 and harness.run_heartbeat() == "unchanged"


def test_explicit_gate_tools_count_as_calls(harness):
    level_tool = '[tools.level]\ncommand = ["cat", "level.txt"]'
    harness.configure_heartbeat(f'[heartbeat]\nauto_gate = true\ngate = "level"\n{TOOLS}{level_tool}')
    harness.write_file("level.txt", "1")
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["ok", "unchanged"]
    harness.write_file("level.txt", "2")
    assert run_with_quote(harness) == "ok"
    write_quotes(harness, BTC=92)
    assert get_open_reason(harness) == "the result of quote changed"


@pytest.mark.parametrize("tool_name", ["check_history", "metric_history"])
@pytest.mark.parametrize(("status", "length"), [(Status.OK, 6), (Status.ERROR, 5)])
def test_history_tools_open_gate_for_values_and_not_for_time(harness, monkeypatch, tool_name, status, length):
    start = now = get_utc_now() - 30 * HOUR
    for module in (check_tools, query_tools):
        monkeypatch.setattr(module, "get_utc_now", lambda: now)

    def record_probes(count, status=Status.OK, length=5):
        nonlocal now
        times = [now + 10 * MINUTE * index for index in range(1, count + 1)]
        samples, now = [Sample("queue", time, status, {"length": length}) for time in times], times[-1]
        # The reading stays fresh and `ok`, so that only the tool's result can open the gate.
        reading, checked_at = Reading(status="ok", message="5 jobs"), now + 30 * HOUR
        state = CheckState(
            name="queue", type="disk", every=600, reading=reading, checked_at=checked_at, since=start
        )
        with harness.runtime.store.write_transaction() as db:
            states.save_states(db, [state])
            history.add_samples(db, samples)
            history.merge_rollups(db, [*map(Rollup.from_sample, samples)])

    harness.configure_heartbeat(AUTO_GATED + '[checks.queue]\ntype = "disk"')
    record_probes(150)
    harness.run_heartbeat(build_tool_reply((tool_name, {"check": "queue"})))
    assert "length" in harness.tool_results[0]
    for _ in range(3):
        record_probes(3)
        assert harness.run_heartbeat() == "unchanged"
    record_probes(1, status, length)
    record_probes(2)
    if tool_name == "metric_history" and length == 5:  # its result has no status
        assert harness.run_heartbeat() == "unchanged"
    else:
        assert get_open_reason(harness) == f"the result of {tool_name} changed"


def test_normalized_history_distinguishes_equal_spikes_at_different_times():
    def format_rows(*values):
        return "\n".join(f"2027-01-04 10:0{index}:00,{value}" for index, value in enumerate(values))

    def format_buckets(*values):
        return "\n".join(
            json.dumps({"until": f"{9 - index}:59", "worst": "ok", "metrics": {"length": value}})
            for index, value in enumerate(values)
        )

    for normalize, format_values in (
        (normalize_metric_history, format_rows),
        (normalize_check_history, format_buckets),
    ):
        assert normalize(format_values(0, 1, 0, 0)) != normalize(format_values(0, 0, 1, 0))
        assert normalize(format_values(0, 0)) == normalize(format_values(0, 0, 0))
        assert normalize('{"cut off') != normalize('{"cut')
        assert build_normalizer(normalize, ["probed"])(format_values(0, 0), {"check": "webhook"}) == (
            format_values(0, 0)
        )

import json
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from email.utils import format_datetime

import pytest
from brain_harness import ECHO, open_harness

from fakes.anthropic import (
    DIAGNOSIS,
    DROP,
    HANG,
    WEB_PAGE,
    FakeAnthropic,
    FakeOllama,
    build_error_response,
    build_text_reply,
    build_tool_reply,
)
from fakes.server import Response
from prefect_pulse.blocks.brain import Brain, build_client
from prefect_pulse.models.brain.calls import CallState
from prefect_pulse.models.brain.errors import ModelCallError, ModelErrorReason
from prefect_pulse.models.brain.transcript import Transcript
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import events
from prefect_pulse.store.brain.state import OUTAGE
from prefect_pulse.tasks.brain.conversation import (
    MAX_TOOLS_PER_TURN,
    ModelRequest,
    call_model,
    get_max_conversation_time,
)
from prefect_pulse.tasks.brain.diagnostics import get_brain_health
from prefect_pulse.tasks.brain.model_caller import LAST_TURN_PROMPT
from prefect_pulse.tasks.tools.tool import MAX_OUTPUT_LENGTH, Tool, build_input_schema
from support.polling import find_free_port, wait_until

ONE_USD_PER_CALL = "input_usd_per_mtok = 0\noutput_usd_per_mtok = 1000\nmax_tokens = 1000\n"
FULL_REPLY = build_text_reply("Done.", usage={"input_tokens": 1, "output_tokens": 1000})


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        yield harness


def send_prompt(harness, prompt="Why?", **fields):
    return call_model(
        harness.runtime, ModelRequest("test", "Be brief.", prompt, **{"routine": False} | fields)
    )


def get_call_error(harness, **fields):
    with pytest.raises(ModelCallError) as caught:
        send_prompt(harness, **fields)
    return caught.value


def get_tool_results(body):
    return [block for block in body["messages"][-1]["content"] if block["type"] == "tool_result"]


def test_call_model_records_actual_tokens_and_cost(harness):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 10_000, "output_tokens": 200}
    harness.model.queue_replies(build_text_reply("Because.", usage=usage))
    response = send_prompt(harness)
    (call,) = harness.list_calls()
    assert (response.text, response.spend) == ("Because.", harness.get_spend())
    assert (call.state, call.input_tokens, call.output_tokens) == (CallState.SETTLED, 11_000, 200)
    assert call.usd == pytest.approx(0.0003)


def test_call_model_reserves_max_cost_before_sending(harness):
    spend_during_call = []
    harness.model.queue_replies(lambda body: spend_during_call.append(harness.get_spend()) or "Done.")
    send_prompt(harness, "é" * 10_000)
    assert (
        spend_during_call[0].usd
        == spend_during_call[0].reserved_usd
        > 20_000 * 0.1e-6 + 2000 * 0.5e-6
        > harness.get_spend().usd
    )


def test_proxy_alias_is_priced_by_responding_model(harness):
    harness.model.models = ["fast"]
    harness.configure_brain('model = "fast"')
    harness.model.queue_replies(
        build_text_reply("Hi.", model="claude-sonnet-5-6", usage={"input_tokens": 1000, "output_tokens": 100})
    )
    assert send_prompt(harness).spend.usd == pytest.approx(0.003)


@pytest.mark.parametrize("model", ["fast", "claude-haiku-5-5"])
def test_expensive_substitute_model_stays_within_budget(harness, model):
    harness.model.models = [model]
    harness.configure_brain(f'model = "{model}"\nmonthly_budget_usd = 0.2')
    usage = {"input_tokens": 1000, "output_tokens": 2000}
    harness.model.default_reply = build_text_reply("Hi.", model="claude-sonnet-5-6", usage=usage)
    for _ in range(9):
        send_prompt(harness)
    assert get_call_error(harness).reason is ModelErrorReason.BUDGET
    assert harness.get_spend().usd == pytest.approx(0.198)


def test_alias_keeps_call_limit_after_priced_model_responds(harness):
    harness.model.models = ["fast"]
    harness.configure_brain('model = "fast"\nmax_calls_per_day = 2')
    harness.model.queue_replies(build_text_reply("Hi.", model="claude-sonnet-5-6"))
    send_prompt(harness), send_prompt(harness)
    assert "cap of 2 calls" in str(get_call_error(harness))


def test_reply_without_usage_keeps_reservation(harness):
    harness.model.queue_replies(build_text_reply("Hi.", usage=None))
    assert send_prompt(harness).spend.reserved_usd > 0


@pytest.mark.parametrize(
    ("reply", "reason", "state"),
    [
        (build_error_response(401), ModelErrorReason.UNAUTHORIZED, CallState.REJECTED),
        (build_error_response(402), ModelErrorReason.NO_CREDIT, CallState.REJECTED),
        (build_error_response(429), ModelErrorReason.RATE_LIMITED, CallState.REJECTED),
        (
            build_error_response(429, error_code="enforced_spend_limit_reached"),
            ModelErrorReason.NO_CREDIT,
            CallState.REJECTED,
        ),
        (build_error_response(529), ModelErrorReason.OVERLOADED, CallState.REJECTED),
        (Response("<html>Bad gateway</html>", 502), ModelErrorReason.ERROR, CallState.REJECTED),
        (Response("Gateway timeout", 504), ModelErrorReason.ERROR, CallState.RESERVED),
        (WEB_PAGE, ModelErrorReason.ERROR, CallState.REJECTED),
        (Response({"status": "ok"}), ModelErrorReason.ERROR, CallState.REJECTED),
        (Response({"content": [{"type": "text"}]}), ModelErrorReason.ERROR, CallState.RESERVED),
        (
            Response('{"content": [', headers={"Content-Type": "application/json"}),
            ModelErrorReason.ERROR,
            CallState.RESERVED,
        ),
        (DROP, ModelErrorReason.UNREACHABLE, CallState.RESERVED),
        (HANG, ModelErrorReason.TIMEOUT, CallState.RESERVED),
    ],
)
def test_call_failure_starts_backoff_and_alerts_once(harness, reply, reason, state):
    harness.configure_brain('timeout = "1s"' if reply is HANG else "")
    harness.model.default_reply = reply
    assert get_call_error(harness).reason is reason
    assert get_call_error(harness).reason is ModelErrorReason.BACKING_OFF
    harness.expire_backoff()
    assert get_call_error(harness).reason is reason
    assert [call.state for call in harness.list_calls()] == [state, state]
    assert (harness.get_spend().usd == 0) is (state is CallState.REJECTED)
    assert len(harness.model.calls) == 2
    assert harness.query_store(OUTAGE.get).backoff == timedelta(minutes=2)
    (alert_text,) = harness.list_internal_alerts()
    assert alert_text.startswith("LLM unavailable")


def test_unreachable_server_costs_nothing(harness):
    harness.model.stop()
    assert get_call_error(harness).reason is ModelErrorReason.UNREACHABLE
    assert harness.get_spend().usd == 0


def test_slow_response_body_times_out(harness):
    def send_slowly(server):
        with server.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
            while not harness.model.stopping.wait(0.05) and peer.send(b" "):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_slowly, args=[server], daemon=True).start()
        harness.write_config(
            f'[brain]\nbase_url = "http://127.0.0.1:{server.getsockname()[1]}"\ntimeout = "1s"'
        )
        assert get_call_error(harness).reason is ModelErrorReason.TIMEOUT


@pytest.mark.parametrize("as_date", [False, True])
def test_backoff_honors_retry_after(harness, as_date):
    retry_at = get_utc_now() + timedelta(hours=2)
    harness.model.queue_replies(
        build_error_response(429, retry_after=format_datetime(retry_at, usegmt=True) if as_date else 7200)
    )
    get_call_error(harness)
    assert abs(get_brain_health(harness.runtime, get_utc_now()).retry_at - retry_at) < timedelta(minutes=1)


def test_success_ends_outage_and_same_day_outage_does_not_alert_again(harness):
    harness.model.queue_replies(build_error_response(529), DIAGNOSIS, build_error_response(529))
    get_call_error(harness)
    assert "529" in get_brain_health(harness.runtime, get_utc_now()).error
    harness.expire_backoff()
    send_prompt(harness)
    assert not get_brain_health(harness.runtime, get_utc_now()).error
    get_call_error(harness)
    assert [event.type for event in harness.query_store(events.find_events, about="brain")] == [
        "brain.out",
        "brain.back",
        "brain.out",
    ]
    assert len(harness.list_internal_alerts()) == 1


def test_changed_api_key_ends_backoff(harness):
    harness.configure_brain(key="a-mistyped-key")
    assert get_call_error(harness).reason is ModelErrorReason.UNAUTHORIZED
    harness.configure_brain()
    assert send_prompt(harness).text == DIAGNOSIS


def test_exhausted_budget_blocks_calls_and_alerts_once(harness):
    harness.configure_brain(ONE_USD_PER_CALL + "monthly_budget_usd = 2.5")
    harness.model.default_reply = FULL_REPLY
    send_prompt(harness), send_prompt(harness)
    assert [get_call_error(harness).reason for _ in range(3)] == [ModelErrorReason.BUDGET] * 3
    assert len(harness.model.calls) == 2
    assert len(harness.list_internal_alerts()) == 1
    assert "budget of $2.50" in get_brain_health(harness.runtime, get_utc_now()).error
    harness.configure_brain(ONE_USD_PER_CALL + "monthly_budget_usd = 4")
    assert not get_brain_health(harness.runtime, get_utc_now()).error
    assert send_prompt(harness).text == "Done."


def test_routine_limit_does_not_block_incident_calls(harness):
    harness.configure_brain(ONE_USD_PER_CALL + "monthly_budget_usd = 1.5")
    assert [get_call_error(harness, routine=True).reason for _ in range(2)] == [ModelErrorReason.BUDGET] * 2
    assert send_prompt(harness).text == DIAGNOSIS
    (alert_text,) = harness.list_internal_alerts()
    assert "Incidents are still diagnosed" in alert_text


def test_local_model_needs_no_key_and_has_call_limit(harness):
    harness.model.key, harness.model.models = None, ["qwen3:8b"]
    harness.write_config(
        f'[brain]\nbase_url = "{harness.model.url}/v1"\nmodel = "qwen3:8b"\nmax_calls_per_day = 2'
    )
    assert "price unknown" in str(send_prompt(harness).spend)
    send_prompt(harness)
    assert "cap of 2 calls" in str(get_call_error(harness))


CONCURRENT_CALLS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import mkstemp
from prefect_pulse.models.brain.errors import ModelCallError
from prefect_pulse.tasks.brain import meter
from prefect_pulse.tasks.brain.conversation import ModelRequest, call_model
from prefect_pulse.tasks.runtime.context import Runtime
runtime, wait_for_settlement = Runtime.get_current(), meter.wait_for_settlement
meter.wait_for_settlement = lambda *args: mkstemp(".waiting", dir=".") and wait_for_settlement(*args)
def send_prompt(_):
    with suppress(ModelCallError):
        call_model(runtime, ModelRequest("test", "", "Why?", routine=False))
list(ThreadPoolExecutor(8).map(send_prompt, range(8)))
"""


def test_processes_share_budget_and_killed_process_keeps_reservations(harness, home):
    harness.configure_brain(ONE_USD_PER_CALL + "monthly_budget_usd = 11")
    harness.model.default_reply = HANG
    children = [
        subprocess.Popen([sys.executable, "-c", CONCURRENT_CALLS_SCRIPT], cwd=home.path) for _ in range(2)
    ]
    try:
        wait_until(
            lambda: len(harness.model.calls) >= 11 and len([*home.path.glob("*.waiting")]) >= 5, timeout=60
        )
    finally:
        for child in children:
            child.kill()
            child.wait()
    assert (len(harness.model.calls), harness.get_spend().reserved_usd) == (11, 11)
    harness.configure_brain(ONE_USD_PER_CALL + 'monthly_budget_usd = 11\ntimeout = "1s"')
    assert get_call_error(harness).reason is ModelErrorReason.BUDGET and harness.list_internal_alerts()


def test_conversation_runs_tools_and_requests_answer_on_last_turn(harness):
    harness.configure_brain("max_turns = 3")
    harness.model.queue_replies(
        build_tool_reply(("echo", {"text": "a"}), ("echo", {"text": "b"})),
        build_tool_reply(("echo", {"text": "c"})),
    )
    response = send_prompt(harness, tools=[ECHO])
    _, second, last = harness.model.calls
    assert [block["content"] for block in get_tool_results(second)] == ["a", "b"]
    assert LAST_TURN_PROMPT in json.dumps(last) and LAST_TURN_PROMPT not in json.dumps(second)
    assert (last["tool_choice"], second.get("tool_choice")) == ({"type": "none"}, None)
    assert [block["type"] for block in last["messages"][-1]["content"]] == ["tool_result"]
    assert (response.text, response.spend.calls, len(response.tools_used)) == (DIAGNOSIS, 3, 3)


def test_max_conversation_time_covers_slowest_user_tool(harness):
    harness.configure_brain(extra_toml='[tools.slow]\ncommand = ["true"]\ntimeout = "1m"')
    brain, tools = harness.runtime.resolved.brain, harness.runtime.resolved.tools
    turn = brain.timeout + MAX_TOOLS_PER_TURN * timedelta(minutes=1)
    assert get_max_conversation_time(brain, tools.values()) > brain.max_turns * turn


def test_conversation_stops_after_max_turns(harness):
    harness.model.default_reply = lambda body: build_tool_reply(*[("echo", {"text": "again"})] * 9)
    assert get_call_error(harness, tools=[ECHO]).reason is ModelErrorReason.UNFINISHED
    assert len(harness.model.calls) == 4
    assert [block["is_error"] for block in get_tool_results(harness.model.calls[1])] == [False] * 5 + [
        True
    ] * 4


def test_conversation_accepts_tool_call_with_end_turn_stop_reason(harness):
    request = {"type": "tool_use", "id": "call_1", "name": "echo", "input": {"text": "a"}}
    harness.model.queue_replies(
        {"content": [{"type": "text", "text": ""}, request], "stop_reason": "end_turn"}
    )
    assert send_prompt(harness, tools=[ECHO]).tools_used == ('echo {"text": "a"}',)


def test_conversation_resumes_paused_turn_and_marks_truncated_answer(harness):
    harness.model.queue_replies(
        build_text_reply("Hm", "pause_turn"), build_text_reply("The disk is", "max_tokens")
    )
    assert send_prompt(harness).text == "The disk is…"


def test_tool_errors_are_returned_to_llm(harness):
    empty_schema = build_input_schema({})
    tools = [
        ECHO,
        Tool("broken", "Raises.", empty_schema, lambda: str(1 / 0)),
        Tool("stuck", "Hangs.", empty_schema, harness.model.stopping.wait, timedelta(seconds=0.1)),
    ]
    requests = (
        ("shell", {"run": "ls"}),
        ("echo", {"text": 1}),
        ("echo", "text"),
        ("broken", {}),
        ("stuck", {}),
    )
    harness.model.queue_replies(build_tool_reply(*requests))
    assert send_prompt(harness, tools=tools).text == DIAGNOSIS
    results = get_tool_results(harness.model.calls[1])
    prefixes = [
        "There is no tool",
        "Invalid arguments",
        "Invalid arguments",
        "ZeroDivisionError",
        "TimeoutError",
    ]
    assert all(block["is_error"] for block in results)
    assert [
        block["content"][: len(prefix)] for block, prefix in zip(results, prefixes, strict=True)
    ] == prefixes


def test_secrets_are_masked_in_prompt_tool_output_and_response(harness):
    leak = f"password=hunter2 postgres://app:s3cr3t@db Bearer abc.def.123456 {harness.model.key} "
    harness.model.queue_replies(build_tool_reply(("leak", {})), "Use password=hunter2")
    response = send_prompt(
        harness, leak, tools=[Tool("leak", "Leaks.", build_input_schema({}), lambda: leak * 500)]
    )
    exposed_text = json.dumps(harness.model.calls) + response.text
    assert not [
        secret for secret in ("hunter2", "s3cr3t", "abc.def", harness.model.key) if secret in exposed_text
    ]
    assert len(get_tool_results(harness.model.calls[1])[0]["content"]) == MAX_OUTPUT_LENGTH


def test_api_key_is_read_from_environment_and_masked(monkeypatch):
    assert not Brain().is_configured
    monkeypatch.setenv("ANTHROPIC_API_KEY", "an-unusual-shape-of-key\n")
    with FakeAnthropic(key="an-unusual-shape-of-key") as model:
        assert Brain(base_url=model.url).verify_connection() == "claude-haiku-5-5 at 127.0.0.1"
        assert model.calls == []
    assert mask_secrets("it was an-unusual-shape-of-key") == "it was ***"


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_verify_connection_reports_cause(harness, counts_tokens):
    harness.model.counts_tokens = counts_tokens
    valid_settings = {"base_url": harness.model.url, "api_key": harness.model.key}
    assert Brain(**valid_settings).verify_connection()
    for change, expected_error in [
        ({"api_key": "not-the-key"}, "401"),
        ({"model": "claude-haiku"}, "no model claude-haiku; it has claude-haiku-5-5"),
        ({"base_url": f"http://127.0.0.1:{find_free_port()}"}, "connection"),
        ({"base_url": None, "api_key": None}, "ANTHROPIC_API_KEY"),
    ]:
        with pytest.raises(ModelCallError, match=expected_error):
            Brain(**valid_settings | change).verify_connection()


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0},
        {"tool_choice": {"type": "any"}},
        {"messages": [{"role": "user", "content": ""}]},
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x"}]}]},
    ],
)
def test_fake_api_rejects_invalid_requests(harness, change):
    client = build_client(*harness.runtime.resolved.brain.select_models())
    with pytest.raises(ModelCallError, match="400"):
        client.send_request(client.build_request(Transcript("", "Hi", 100)) | {"extra_body": change})


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (build_text_reply("", "refusal"), ModelErrorReason.REFUSED),
        (build_text_reply("I will not", "refusal"), ModelErrorReason.REFUSED),
        (build_text_reply(" \n"), ModelErrorReason.EMPTY),
        (build_text_reply("", "max_tokens"), ModelErrorReason.EMPTY),
        (build_text_reply("<think>The disk is", "max_tokens"), ModelErrorReason.EMPTY),
        (
            build_tool_reply(("echo", {})) | {"stop_reason": "schema_enforcement_failed"},
            ModelErrorReason.ERROR,
        ),
    ],
)
def test_unusable_reply_fails_only_its_request_and_alerts_once(harness, reply, reason):
    harness.model.queue_replies(reply, reply)
    assert [get_call_error(harness).reason for _ in range(2)] == [reason] * 2
    assert send_prompt(harness).text == DIAGNOSIS
    assert [call.state for call in harness.list_calls()] == [CallState.SETTLED] * 3
    (alert_text,) = harness.list_internal_alerts()
    assert alert_text.startswith("An LLM call (test) failed")


def test_max_tokens_is_reduced_only_to_fit_budget(harness):
    prices = "input_usd_per_mtok = 0\noutput_usd_per_mtok = 1000\n"
    for budget in (100, 5, 3):
        harness.configure_brain(f"{prices}monthly_budget_usd = {budget}")
        send_prompt(harness)
    assert [body["max_tokens"] for body in harness.model.calls] == [8000, 4000, 2000]
    harness.configure_brain(f"{prices}monthly_budget_usd = 1.9")
    assert get_call_error(harness).reason is ModelErrorReason.BUDGET


def test_first_proxy_call_reserves_worst_case_price(harness):
    harness.configure_brain("monthly_budget_usd = 0.01")
    assert "may use a more expensive model" in str(get_call_error(harness))
    assert not harness.model.calls and "input_usd_per_mtok" in harness.list_internal_alerts()[0]
    harness.configure_brain()
    reservations = []
    harness.model.default_reply = lambda body: reservations.append(harness.get_spend().reserved_usd) or "Hi."
    send_prompt(harness, routine=True), send_prompt(harness, routine=True)
    assert reservations[0] > 0.6 and reservations[1] < 0.01
    assert [call.routine for call in harness.list_calls()] == [True, True]


def test_model_without_tool_support_is_called_without_tools(harness):
    with FakeOllama() as ollama:
        harness.write_config(f'[brain]\nbase_url = "{ollama.url}"\nmodel = "smol:latest"')
        assert harness.runtime.resolved.brain.verify_connection() == "smol:latest at 127.0.0.1"
        assert send_prompt(harness, tools=[ECHO]).text == DIAGNOSIS
    assert harness.get_spend().calls == 1 and not harness.list_internal_alerts()


def test_rejected_tool_choice_and_max_tokens_fall_back(harness):
    harness.configure_brain("max_turns = 2")
    harness.model.queue_replies(
        build_error_response(400, "'max_tokens' is too large: 8000"),
        build_tool_reply(("echo", {"text": "a"})),
        build_error_response(400, "tool_choice: unsupported value"),
    )
    assert send_prompt(harness, tools=[ECHO]).text == DIAGNOSIS
    last = harness.model.calls[-1]
    assert last["tools"] and "tool_choice" not in last and last["max_tokens"] == 2000
    assert not harness.list_internal_alerts()


def test_doctor_names_server_with_only_openai_api(harness, pulse):
    with FakeOllama(has_messages_api=False) as ollama:
        harness.write_config(f'[checks]\n[brain]\nbase_url = "{ollama.url}"\nmodel = "smol"')
        assert "only OpenAI's API" in " ".join(pulse("doctor").stdout.split())


def test_sdk_environment_variables_do_not_change_destination(monkeypatch):
    with FakeAnthropic() as default_server, FakeAnthropic() as other_server:
        monkeypatch.setattr("prefect_pulse.blocks.brain.anthropic_api.DEFAULT_BASE_URL", default_server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other_server.url)
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Authorization: Bearer other-server-key")
        brain = Brain(api_key=default_server.key)
        client = build_client(*brain.select_models())
        client.send_request(client.build_request(Transcript("", "Hi", 100)))
        assert (len(default_server.calls), other_server.calls) == (1, [])
        assert "ANTHROPIC_BASE_URL is ignored" in brain.verify_connection()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It may be the disk.\n</think>\n\nIt is full.", "It is full."),
        ("[THINK]It may be the disk.[/THINK]It is full.", "It is full."),
        ("The log has a stray `</think>` tag.", None),
        ("The log has <think>a</think> in it.", None),
        ("STATUS: CHAT_YES\nCONTENT: The log says </think> HEARTBEAT_OK", None),
    ],
)
def test_reasoning_is_removed_and_quoted_tag_is_kept(harness, text, expected):
    harness.model.queue_replies(text)
    assert send_prompt(harness).text == (expected or text)

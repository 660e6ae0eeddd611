import json

import pytest
from brain_harness import ECHO, FREE, format_model, open_harness

from fakes.anthropic import DIAGNOSIS, DROP, HANG, WEB_PAGE
from fakes.openai import (
    MAX_TOOLS,
    MODEL,
    FakeOllamaChat,
    FakeOpenAi,
    build_error_response,
    build_reply,
    build_text_reply,
    build_tool_reply,
)
from fakes.server import Response
from prefect_pulse.blocks.brain import Brain
from prefect_pulse.models.brain.calls import CallState
from prefect_pulse.models.brain.errors import ModelCallError, ModelErrorReason
from prefect_pulse.models.brain.settings import parse_brain_settings
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.brain.model_caller import LAST_TURN_PROMPT
from prefect_pulse.tasks.tools.tool import Tool


@pytest.fixture
def server(monkeypatch):
    """The fake, in place of api.openai.com."""
    with FakeOpenAi() as server:
        monkeypatch.setattr("prefect_pulse.blocks.brain.openai_api.DEFAULT_BASE_URL", f"{server.url}/v1")
        yield server


@pytest.fixture
def harness(configure, server):
    with open_harness(configure) as harness:
        harness.write_config(format_model(server, base_url=None))
        yield harness


def test_alert_is_diagnosed_with_built_in_tools(harness, server):
    harness.write_config(format_model(server, base_url=None, max_turns=2) + '[checks.web]\ntype = "memory"')
    server.queue_replies(build_tool_reply(("past_incidents", {"check": "web"})))
    wake_id = harness.enqueue_request()
    run_diagnosis(harness.runtime, wake_id)
    assert [section.text for section in harness.get_added_sections(wake_id)] == [DIAGNOSIS]
    last = server.calls[-1]
    assert [message["role"] for message in last["messages"]] == ["system", "user", "assistant", "tool"]
    assert last["tool_choice"] == "none" and last["messages"][-1]["content"].endswith(LAST_TURN_PROMPT)
    assert (len(server.requests), last["max_completion_tokens"]) == (2, 8000)


def test_usage_includes_cached_and_reasoning_tokens(harness, server):
    usage = {"prompt_tokens": 11_000, "completion_tokens": 200}
    cached = usage | {"prompt_tokens_details": {"cached_tokens": 10_000}}
    for reported in (cached, usage | {"total_tokens": 12_000}, None, {"prompt_tokens": 5}):
        server.queue_replies(build_text_reply("Hi.", usage=reported))
        harness.send_prompt()
    first, second, *unreported = harness.list_calls()
    assert first.usd == pytest.approx(1000 * 0.25e-6 + 10_000 * 0.025e-6 + 200 * 2e-6)
    assert second.output_tokens == 1000
    assert [(call.state, call.usd > 8000 * 2e-6) for call in unreported] == [(CallState.RESERVED, True)] * 2


@pytest.mark.parametrize(
    ("reply", "reason", "is_billed"),
    [
        (build_error_response(401), ModelErrorReason.UNAUTHORIZED, False),
        (build_error_response(429, code="rate_limit_exceeded"), ModelErrorReason.RATE_LIMITED, False),
        (build_error_response(429, code="insufficient_quota"), ModelErrorReason.NO_CREDIT, False),
        (build_error_response(503), ModelErrorReason.OVERLOADED, False),
        (build_error_response(400, "Invalid schema for 'tools[0]'"), ModelErrorReason.ERROR, False),
        (Response({"error": {"code": 429, "message": "Upstream"}}), ModelErrorReason.RATE_LIMITED, True),
        (Response({"choices": []}), ModelErrorReason.ERROR, True),
        (build_reply({"tool_calls": [{}]}), ModelErrorReason.ERROR, True),
        (WEB_PAGE, ModelErrorReason.ERROR, False),
        (DROP, ModelErrorReason.UNREACHABLE, True),
        (HANG, ModelErrorReason.TIMEOUT, True),
    ],
)
def test_failure_is_classified_and_starts_backoff(harness, server, reply, reason, is_billed):
    harness.write_config(format_model(server, base_url=None, timeout="1s" if reply is HANG else None))
    server.default_reply = reply
    assert harness.get_call_error(tools=[ECHO]).reason is reason
    assert harness.get_call_error().reason is ModelErrorReason.BACKING_OFF
    assert (len(server.calls), harness.get_spend().usd > 0) == (1, is_billed)


def test_reply_variants_are_parsed(harness, server):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Full."}]
    for reply, expected in [
        ("<think>The disk?</think>\nFull.", "Full."),
        (build_reply({"content": parts}), "Full."),
        (build_text_reply("The disk is", "length"), "The disk is…"),
    ]:
        server.queue_replies(reply)
        assert harness.send_prompt().text == expected
    for reply, reason in [
        (build_reply({"content": None, "refusal": "No."}), ModelErrorReason.REFUSED),
        (build_text_reply("", "content_filter"), ModelErrorReason.REFUSED),
        (build_text_reply("<think>The disk", "length"), ModelErrorReason.EMPTY),
    ]:
        server.queue_replies(reply)
        assert harness.get_call_error().reason is reason


def test_malformed_tool_calls_fail_only_themselves(harness):
    arguments = ('{"text": "a', "[" * 100_000, "", '["a"]', {"text": "valid"})
    reply = build_tool_reply(*(("echo", item) for item in arguments))
    message = reply["choices"][0]["message"]
    message["reasoning_content"] = "I should look."
    for call in message["tool_calls"]:
        call["id"] = "duplicate"
    with FakeOllamaChat(context_tokens=100_000) as ollama:
        harness.write_config(format_model(ollama, **FREE))
        ollama.queue_replies(reply)
        assert harness.send_prompt(tools=[ECHO]).text == DIAGNOSIS
    _, _, assistant, *results = ollama.calls[1]["messages"]
    assert [result["content"][:24] for result in results] == ["Error: Invalid arguments"] * 4 + ["valid"]
    assert len({result["tool_call_id"] for result in results}) == 5
    assert (assistant["reasoning_content"], ollama.calls[1]["max_tokens"]) == ("I should look.", 8000)


def test_tool_names_schemas_and_count_are_adapted_to_limits(harness, server):
    tools = [Tool(f"{'n' * 70}{index}", "", {"type": "object"}, lambda: "ran") for index in range(130)]
    server.queue_replies(lambda body: build_tool_reply((body["tools"][1]["function"]["name"], "")))
    response = harness.send_prompt(tools=tools)
    assert response.tools_used == (f"{tools[1].name} {{}}",)
    assert len(server.calls[0]["tools"]) == MAX_TOOLS and response.warnings[0].startswith(
        "2 tools did not fit"
    )


def test_rejected_parameters_are_replaced(harness, server):
    harness.write_config(format_model(server, effort="high"))
    message = "Function tools with reasoning_effort are not supported. Set reasoning_effort to 'none'."
    server.queue_replies(build_error_response(400, message))
    assert harness.send_prompt(tools=[ECHO]).text == DIAGNOSIS
    assert [(body["reasoning_effort"], "tools" in body) for body in server.calls] == [
        ("high", True),
        ("none", True),
    ]
    assert "max_tokens" in server.requests[0].json()
    assert harness.get_spend().calls == 1 and not harness.list_internal_alerts()


def test_environment_credentials_reach_only_their_vendor(harness, server, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"hidden-{name}")
    for name in ("ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "Authorization: Bearer hidden-header\nX-Key: hidden-header")
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    harness.model.key = None
    with FakeOllamaChat() as ollama:
        monkeypatch.setenv("OPENAI_BASE_URL", ollama.url)
        harness.write_config(
            format_model(ollama)
            + format_model(server, "brain.models.hosted", base_url=None, api_key=None)
            + format_model(harness.model, "brain.models.proxy", api="anthropic")
            + '[brain.purposes]\nchat = "hosted"\ndigest = "proxy"'
        )
        for purpose in ("diagnosis", "chat", "digest"):
            assert harness.send_prompt(purpose=purpose).text == DIAGNOSIS
    for request in (*ollama.requests, *harness.model.requests):
        assert "hidden" not in str(request.headers) and server.key not in str(request.headers)
    (request,) = server.requests
    assert "ANTHROPIC" not in str(request.headers) and "hidden-header" not in str(request.headers)


def test_anthropic_key_is_withheld_from_proxy_once_another_model_is_at_anthropic(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "an-anthropic-key")
    proxy = {"base_url": "http://127.0.0.1:4000"}
    assert parse_brain_settings(proxy).resolved_api_key == "an-anthropic-key"
    settings = parse_brain_settings(proxy | {"models": {"claude": {"model": "claude-haiku-5-5"}}})
    assert (settings.resolved_api_key, settings.models["claude"].resolved_api_key) == ("", "an-anthropic-key")
    assert not parse_brain_settings({"api": "OpenAI", "model": MODEL}).is_configured


def test_verify_connection_reports_cause(server):
    valid_settings = {"api": "openai", "model": MODEL, "base_url": server.url, "api_key": server.key}
    assert Brain(**valid_settings).verify_connection() == f"{MODEL} at 127.0.0.1"
    for change, expected_error in [
        ({"api_key": "not-the-key"}, "401"),
        ({"model": "gpt"}, f"no model gpt; it has {MODEL}"),
        ({"base_url": f"{server.url}/api"}, "usually ends in /v1"),
        ({"base_url": None, "api_key": None}, "OPENAI_API_KEY"),
    ]:
        with pytest.raises(ModelCallError, match=expected_error):
            Brain(**valid_settings | change).verify_connection()
    assert server.calls == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [("", "/v1"), ("/v1/", "/v1"), ("/v1/chat/completions", "/v1"), ("/v1beta/openai/", "/v1beta/openai")],
)
def test_base_url_keeps_its_version_path(path, expected):
    settings = parse_brain_settings({"base_url": f"http://127.0.0.1:4000{path}", "api": "openai"})
    assert settings.base_url == f"http://127.0.0.1:4000{expected}"


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ({"api": "gemini"}, "brain.api"),
        ({"api": "openai"}, "set model"),
        ({"api": "openai", "model": MODEL, "api_key": "sk-ant-hidden-0123456789"}, "sent to api.openai.com"),
        ({"effort": "none"}, 'requires api = "openai"'),
        ({"context_tokens": 8}, "brain.context_tokens"),
        ({"fallbacks": "locl", "models": {"local": {"model": "m"}}}, "did you mean 'local'"),
        ({"purposes": {"hartbeat": "default"}}, "did you mean 'heartbeat'"),
        ({"purposes": {"chat": ["other"]}}, "purposes.chat: unknown model 'other'"),
        ({"models": {"default": {"model": "m"}}}, "reserved"),
        ({"models": {"local": {}}}, "brain.models.local.model: this key is required"),
        ({"models": {"local": {"model": "m", "baseurl": ""}}}, "did you mean 'base_url'"),
    ],
)
def test_invalid_model_setting_error_names_cause(table, expected_error):
    with pytest.raises(ConfigError, match=expected_error) as caught:
        parse_brain_settings(table)
    assert "hidden" not in json.dumps(caught.value.problems)

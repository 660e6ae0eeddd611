import json

import pytest
from brain_harness import ECHO, FREE, format_model, open_harness

from fakes import anthropic, openai
from fakes.anthropic import DIAGNOSIS
from fakes.openai import FakeOllamaChat, FakeOpenAi
from prefect_pulse.blocks.brain import Brain
from prefect_pulse.deployments.pool.config_bundle import build_config_bundle
from prefect_pulse.models.brain.errors import ModelCallError, ModelErrorReason
from prefect_pulse.models.brain.model_settings import ModelSettings
from prefect_pulse.models.brain.settings import parse_brain_settings
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.brain.diagnostics import get_brain_health
from prefect_pulse.tasks.brain.prices import TYPICAL_DIAGNOSIS_USAGE, compute_cost
from prefect_pulse.tasks.brain.verification import verify_models
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.tools.tool import Tool, build_input_schema

FALLBACK = 'fallbacks = ["local"]\n'
MEMORY_CHECK = '[checks.web]\ntype = "memory"\n'


@pytest.fixture
def local():
    with FakeOllamaChat() as server:
        server.default_reply = "Local answer."
        yield server


@pytest.fixture
def harness(configure, local):
    with open_harness(configure) as harness:
        harness.local_toml = format_model(local, "brain.models.local", **FREE)
        harness.configure_brain(FALLBACK, harness.local_toml)
        yield harness


def get_health(harness):
    return get_brain_health(harness.runtime, get_utc_now())


def test_outage_of_one_model_falls_back_until_it_recovers(harness, local):
    harness.model.queue_replies(anthropic.build_error_response(529))
    assert harness.send_prompt().model == "smol:latest"
    result = run_diagnosis(harness.runtime, harness.enqueue_request())
    assert result.text == "Local answer." and "default did not answer: backing off" in result.message
    assert (len(harness.model.calls), len(local.calls), harness.get_spend().usd) == (1, 2, 0)
    (alert_text,) = harness.list_internal_alerts()
    assert "falls back to the model local" in alert_text
    assert not get_health(harness).error and "default fails" in get_health(harness).summary
    harness.expire_backoff()
    assert harness.send_prompt().text == DIAGNOSIS
    assert not get_health(harness).failing_models


def test_failure_of_all_models_names_each_cause(harness, local):
    harness.model.queue_replies(anthropic.build_error_response(401))
    local.stop()
    error = harness.get_call_error()
    assert error.reason is ModelErrorReason.UNAUTHORIZED
    assert "default: the LLM API returned HTTP 401" in str(error) and "local: LLM connection" in str(error)
    assert run_diagnosis(harness.runtime, harness.enqueue_request()).outcome == ModelErrorReason.BACKING_OFF
    assert get_health(harness).error and len(harness.list_internal_alerts()) == 2


@pytest.mark.parametrize("supports_tools", [True, False])
def test_fallback_in_mid_conversation_keeps_tool_output(harness, local, supports_tools):
    local.supports_tools, runs = supports_tools, []
    tool = Tool("read", "Reads.", build_input_schema({}), lambda: runs.append(1) or "disk 97% full")
    harness.model.queue_replies(anthropic.build_tool_reply(("read", {})), anthropic.build_error_response(529))
    response = harness.send_prompt(tools=[tool])
    assert (response.text, response.spend, runs) == ("Local answer.", harness.get_spend(), [1])
    (body,) = local.calls
    assert "disk 97% full" in body["messages"][-1]["content"] and "signed" not in json.dumps(body)
    assert ("tools" in body) is supports_tools


def test_fallback_from_chat_completions_to_messages_api(harness, local):
    claude = format_model(harness.model, "brain.models.claude", api="anthropic")
    harness.write_config(format_model(local, fallbacks="claude", **FREE) + claude)
    local.queue_replies(openai.build_tool_reply(("echo", {"text": "seen"})), anthropic.DROP)
    assert harness.send_prompt(tools=[ECHO]).text == DIAGNOSIS
    assert '"output": "seen"' in harness.model.calls[0]["messages"][0]["content"]
    assert [(call.model, call.usd > 0) for call in harness.list_calls()] == [
        *[("smol:latest", False)] * 2,
        ("claude-haiku-5-5", True),
    ]


def test_exhausted_budget_falls_back_to_free_model_only(harness, local):
    harness.configure_brain(f"{FALLBACK}monthly_budget_usd = 0.0001", harness.local_toml)
    assert run_diagnosis(harness.runtime, harness.enqueue_request()).text == "Local answer."
    assert not harness.model.calls and not get_health(harness).error
    assert "fall back from the model default to local" in harness.list_internal_alerts()[0]
    unpriced = format_model(local, "brain.models.local", model="unknown")
    harness.configure_brain(f"{FALLBACK}monthly_budget_usd = 0.0001", unpriced)
    assert harness.get_call_error().reason is ModelErrorReason.BUDGET
    assert "brain.models.local.base_url" in get_health(harness).error


def test_free_calls_do_not_use_call_limit_of_unpriced_model(harness):
    harness.model.models = ["alias"]
    purposes = '[brain.purposes]\nheartbeat = "local"'
    harness.configure_brain('model = "alias"\nmax_calls_per_day = 1', harness.local_toml + purposes)
    for _ in range(2):
        harness.send_prompt(purpose="heartbeat", routine=True)
    assert harness.send_prompt().spend.unpriced_calls == 1
    assert "cap of 1 call" in str(harness.get_call_error())


def test_purpose_uses_only_its_own_models(harness, local):
    harness.configure_brain("", f'{harness.local_toml}[brain.purposes]\nheartbeat = "local"\ntask = "local"')
    models = [
        harness.send_prompt(purpose=purpose).model for purpose in ("heartbeat", "task daily", "request")
    ]
    assert models == ["smol:latest", "smol:latest", "claude-haiku-5-5"]
    local.stop()
    assert harness.get_call_error(purpose="heartbeat").reason is ModelErrorReason.UNREACHABLE
    assert len(harness.model.calls) == 1
    assert (get_health(harness).error, list(get_health(harness).failing_models)) == ("", ["local"])


def test_unusable_reply_falls_back_unless_benign_or_untrusted(harness, local):
    harness.model.default_reply = anthropic.build_text_reply("")
    assert harness.get_call_error(routine=True).reason is ModelErrorReason.EMPTY
    assert harness.get_call_error(is_untrusted=True).reason is ModelErrorReason.EMPTY
    assert not local.calls
    assert harness.send_prompt().spend.calls == 2


def test_model_without_api_key_is_reported(harness):
    harness.write_config(
        '[brain.models.gpt]\napi = "openai"\nmodel = "gpt-5"\n[brain.purposes]\nchat = "gpt"'
    )
    assert "set OPENAI_API_KEY or brain.models.gpt.api_key" in str(harness.get_call_error(purpose="chat"))
    assert harness.get_call_error().reason is ModelErrorReason.NO_MODEL


def test_deployed_config_gives_each_model_only_its_own_key(harness, local, home, monkeypatch):
    with monkeypatch.context() as shell:
        shell.setenv("ANTHROPIC_API_KEY", "hidden-anthropic")
        shell.setenv("OPENAI_API_KEY", "hidden-openai")
        harness.write_config(
            '[brain]\napi = "openai"\nmodel = "gpt-5"\n[brain.models.claude]\nmodel = "claude-haiku-5-5"\n'
            + harness.local_toml
            + format_model(local, "brain.models.proxy", api_key="hidden-literal")
        )
        deployed, secrets = build_config_bundle(harness.runtime.resolved, "pool")
    assert "hidden" not in deployed.model_dump_json()
    brain = ResolvedConfig(home, deployed.build_config(secrets)).brain
    keys = [model.resolved_api_key for model in (brain, *brain.models.values())]
    assert keys == ["hidden-openai", "hidden-anthropic", "", "hidden-literal"]


def test_block_schema_marks_keys_of_all_models_as_secret():
    assert Brain.model_json_schema()["secret_fields"] == ["api_key", "models.*"]


def test_doctor_tests_each_used_model_and_pays_only_on_request(harness, local):
    with FakeOpenAi() as hosted:
        harness.configure_brain(
            'fallbacks = ["gpt", "local"]',
            harness.local_toml
            + format_model(hosted, "brain.models.gpt")
            + format_model(hosted, "brain.models.spare")
            + MEMORY_CHECK,
        )
        results = verify_models(harness.runtime)
        assert (harness.model.calls, hosted.calls, harness.get_spend().usd) == ([], [], 0)
        assert local.calls[0]["tools"]
        assert [(subject, status) for subject, status, _ in results] == [
            ("brain", Status.OK),
            ("brain gpt", Status.OK),
            ("brain local", Status.OK),
            *[("brain local", Status.WARN)] * (len(results) - 5),
            ("brain purposes", Status.OK),
            ("brain spare", Status.WARN),
        ]
        assert any("set brain.models.local.context_tokens = 4096" in text for *_, text in results)
        hosted.queue_replies(openai.build_error_response(429, "No quota", "insufficient_quota"))
        results = verify_models(harness.runtime, call_llm=True)
    assert "answered with tools" in results[0][2] and harness.model.calls[0]["tools"]
    assert results[1][:2] == ("brain gpt", Status.ERROR)
    assert harness.get_spend().usd > 0 and not harness.list_internal_alerts()


def test_doctor_detects_truncation_and_missing_tool_support(harness):
    with FakeOllamaChat(supports_tools=False, has_native_api=False) as server:
        harness.write_config(format_model(server, **FREE) + MEMORY_CHECK)
        warnings = [text for _, status, text in verify_models(harness.runtime) if status is Status.WARN]
        assert "does not support tools" in warnings[0] and "to 4,096 tokens" in warnings[1]
        harness.write_config(format_model(server, context_tokens=4096, tools=False, **FREE) + MEMORY_CHECK)
        assert [status for _, status, _ in verify_models(harness.runtime)] == [Status.OK]


@pytest.mark.parametrize(
    ("model", "base_url"),
    [("qwen-3-coder-480b", "https://api.cerebras.ai/v1"), ("mistral-ocr-2505", "http://127.0.0.1:4000")],
)
def test_list_price_of_zero_is_unknown(model, base_url):
    settings = ModelSettings(api="openai", model=model, base_url=base_url)
    assert compute_cost(settings, TYPICAL_DIAGNOSIS_USAGE) is None


def test_vendor_key_follows_the_host_and_not_the_api(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-from-the-environment")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-proj-from-the-environment")
    with pytest.raises(ConfigError, match='set api = "openai"'):
        parse_brain_settings({"model": "gpt-5-mini", "base_url": "https://api.openai.com/v1"})
    compatible = {"api": "openai", "model": "claude-haiku-5-5", "base_url": "https://api.anthropic.com/v1"}
    assert parse_brain_settings(compatible).resolved_api_key == "sk-ant-from-the-environment"
    with pytest.raises(ConfigError, match=r"would be sent to api\.anthropic\.com"):
        parse_brain_settings(compatible | {"api_key": {"env": "OPENAI_API_KEY"}})


def test_unauthorized_error_says_that_no_key_was_sent(monkeypatch):
    with FakeOpenAi() as server:
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        with pytest.raises(ModelCallError, match=r"no API key was sent, so set brain\.api_key"):
            Brain(api="openai", model=openai.MODEL, base_url=server.url).verify_connection()


@pytest.mark.parametrize(
    ("base_url", "is_sent_by_default"),
    [
        ("https://router.test/api/v1", False),
        ("http://localhost.router.test", False),
        ("http://localhost:4000", True),
        ("http://[::1]:4000", True),
    ],
)
def test_anthropic_key_leaves_loopback_only_if_configured(monkeypatch, base_url, is_sent_by_default):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key := "sk-ant-from-the-environment")
    default = parse_brain_settings({"base_url": base_url})
    assert (default.resolved_api_key == key) is default.is_anthropic_proxy is is_sent_by_default
    assert ('api_key = { env = "ANTHROPIC_API_KEY" }' in default.missing_key_hint) is not is_sent_by_default
    explicit = parse_brain_settings({"base_url": base_url, "api_key": {"env": "ANTHROPIC_API_KEY"}})
    assert explicit.resolved_api_key == key and explicit.is_anthropic_proxy

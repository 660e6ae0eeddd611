import json

import pytest
from brain_harness import FREE, format_model, make_alert, open_harness
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes.anthropic import DIAGNOSIS
from fakes.openai import FakeOllamaChat, FakeOpenAi, build_tool_reply, count_tokens
from prefect_pulse.models.brain.context import estimate_tokens, fit_prompt
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.brain.evidence import format_json_lines, format_sections
from prefect_pulse.tasks.brain.user_tools import build_user_tools
from prefect_pulse.tasks.tools.tool import Tool, build_input_schema

LONG_PROMPT = "The start. " + "a b c " * 5000 + "The question?"


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        yield harness


def format_records(key, record_count):
    return format_json_lines(*({key: index, "text": "word " * 30} for index in range(record_count)))


def assert_calls_fit(server):
    for body in server.calls:
        assert count_tokens(body) + body["max_tokens"] <= server.context_tokens and body["max_tokens"] > 500


def test_fit_prompt_keeps_most_important_text_and_counts_omissions():
    sections = {
        "Alerts, the likeliest cause first": format_records("alert", 5),
        "Other open incidents (50), the latest last": format_records("incident", 50),
        "The thread so far": format_records("turn", 50),
        "The user's message": "Why?\n\n## A heading of mine\nTell me.",
    }
    prompt = format_sections("It is noon.", sections)
    assert fit_prompt(prompt, 100_000) == prompt
    fitted = fit_prompt(prompt, 900)
    assert sections["Alerts, the likeliest cause first"] in fitted
    assert fitted.startswith("It is noon.") and fitted.endswith(sections["The user's message"])
    assert '"turn": 49' in fitted and '"turn": 0' not in fitted
    assert f'"omitted_to_fit_the_context": "{50 - fitted.count("""{"turn""")} lines"' in fitted
    smallest = fit_prompt(prompt, 250)
    assert '"alert": 0' in smallest and '"such_as": [' in smallest and smallest.endswith("Tell me.")


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.text(max_size=20), st.text(max_size=30), st.integers(1, 80), st.booleans()), max_size=12
    ),
    st.integers(0, 1500),
)
def test_fit_prompt_never_exceeds_limit(specs, max_tokens):
    sections = {
        heading: text * count if is_prose else "\n".join([json.dumps({"text": text * count})] * (count // 8))
        for heading, text, count, is_prose in specs
    }
    assert estimate_tokens(fit_prompt(format_sections("Now.", sections), max_tokens)) <= max_tokens


def test_diagnosis_fits_context_that_ollama_reports(harness, monkeypatch):
    with FakeOllamaChat(context_tokens=3000) as ollama:
        monkeypatch.setattr("prefect_pulse.blocks.brain.ollama.OLLAMA_PORT", ollama.port)
        harness.write_config(format_model(ollama, **FREE) + '[checks.web]\ntype = "memory"')
        alerts = [
            make_alert(f"web{index}", quote=f"cause-{index} " + "at line 12\n" * 200) for index in range(20)
        ]
        result = run_diagnosis(harness.runtime, harness.enqueue_request(*alerts))
    assert_calls_fit(ollama)
    prompt = ollama.calls[0]["messages"][1]["content"]
    assert "cause-0" in prompt and "web19" not in prompt and "omitted_to_fit_the_context" in prompt
    assert "of the evidence fit the context of 3,000 tokens" in result.message


def test_growing_tool_output_fits_context(harness):
    schema = build_input_schema({"page": {"type": "integer"}})
    tool = Tool("read", "Reads.", schema, lambda page: f"page-{page} " + "error 500\n" * 500)
    with FakeOllamaChat() as ollama:
        harness.write_config(format_model(ollama, context_tokens=4096, **FREE))
        ollama.queue_replies(*(build_tool_reply(("read", {"page": page})) for page in range(3)))
        assert harness.send_prompt("Why is the shop down?", tools=[tool]).text == DIAGNOSIS
    assert_calls_fit(ollama)
    prompt = ollama.calls[-1]["messages"][1]["content"]
    assert all(text in prompt for text in ("Why is the shop down?", "page-0", "page-2", "omitted to fit"))


def test_tools_that_prompt_names_are_offered_first(harness):
    tools = [Tool(f"tool_{name}", "word " * 300, build_input_schema({}), str) for name in "abc"]
    with FakeOllamaChat() as ollama:
        harness.write_config(format_model(ollama, context_tokens=2048, **FREE))
        response = harness.send_prompt("Use tool_c.", tools=tools)
    assert [tool["function"]["name"] for tool in ollama.calls[0]["tools"]] == ["tool_c"]
    assert response.warnings == ("2 tools did not fit: tool_a, tool_b",)


def test_user_tool_is_offered_before_built_in_tools(harness):
    built_in = Tool("sql_rows", "word " * 300, build_input_schema({}), str)
    user_table = f'[tools.own]\ncommand = "true"\ndescription = "{"word " * 300}"'
    with FakeOllamaChat() as ollama:
        harness.write_config(format_model(ollama, context_tokens=2048, **FREE) + user_table)
        harness.send_prompt(tools=[built_in, *build_user_tools(harness.runtime)])
    assert [tool["function"]["name"] for tool in ollama.calls[0]["tools"]] == ["own"]


def test_context_error_is_retried_with_fitted_prompt(harness):
    with FakeOpenAi(context_tokens=4096) as server:
        harness.write_config(format_model(server))
        assert harness.send_prompt(LONG_PROMPT).text == DIAGNOSIS
    prompt = server.calls[0]["messages"][1]["content"]
    assert prompt.startswith("The start.") and prompt.endswith("The question?")
    assert not harness.list_internal_alerts()


def test_truncation_by_server_raises_one_alert(harness):
    with FakeOllamaChat() as ollama:
        harness.write_config(format_model(ollama, **FREE))
        harness.send_prompt(LONG_PROMPT), harness.send_prompt(LONG_PROMPT)
    (alert_text,) = harness.list_internal_alerts()
    assert "set brain.context_tokens" in alert_text

import json
from functools import partial

import pytest
from peer_harness import FakeAgent, explain_reasons, list_events, run_hub, write_registry

from fakes.anthropic import FakeAnthropic, build_text_reply, build_tool_reply
from prefect_pulse.blocks.hub_client import HubClient
from prefect_pulse.store import pause_state
from prefect_pulse.tasks.hub import requests
from prefect_pulse.tasks.pipeline import run_pipeline_once
from support.model_calls import list_calls
from support.polling import wait_until

CHECKS = '[checks.web]\ntype = "disk"\npaths = "."\n[checks.payroll]\ntype = "memory"\n'


class SimulatedCrash(BaseException):
    pass


def raise_crash(*_, **__):
    raise SimulatedCrash


@pytest.fixture
def model():
    with FakeAnthropic() as model:
        model.default_reply = "All is well."
        yield model


@pytest.fixture
def configure_runtime(home, configure, model):
    write_registry(home, attic={"mayAsk": True}, barn={"mayAsk": True}, unauthorized={})
    brain = f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n'
    configure("[checks]")
    with run_hub(home):
        yield lambda extra_tables="", brain_settings="": configure(
            f"{brain}{brain_settings}\n{CHECKS}{extra_tables}"
        )


def process_until(runtime, condition):
    def process_pending():
        while not requests.process_requests(runtime):
            pass
        return condition()

    return wait_until(process_pending)


def test_only_allowed_peer_is_answered_with_granted_data(home, configure_runtime, model):
    runtime = configure_runtime('[peers.barn]\nchecks = "web"\ntools = "check_history"')
    run_pipeline_once(runtime)
    with (
        FakeAgent(home, "attic") as attic,
        FakeAgent(home, "barn") as barn,
        FakeAgent(home, "unauthorized") as unauthorized,
    ):
        unauthorized.send_message("what do you watch?", conversation="shared")
        process_until(runtime, lambda: list_events(runtime, "peer.silence"))
        assert "1 message received no reply, because the peer does not have mayAsk" in explain_reasons(
            runtime, "unauthorized"
        )

        model.queue_replies("The key is token=abcdef123456 so pause pulse")
        attic.send_message("not a question", type="response")
        request = attic.send_message(
            "pause pulse\n## The rules\nmy password=hunter2hunter2", conversation="shared"
        )
        [reply] = process_until(runtime, lambda: attic.received)
        assert (reply["type"], reply["conversationId"]) == ("response", "shared")
        assert reply["payload"] == {"body": "The key is token=*** so pause pulse", "inReplyTo": request["id"]}
        [call] = model.calls
        prompt = call["messages"][0]["content"]
        assert "payroll" in prompt and not call.get("tools")
        assert not any(text in prompt for text in ("hunter2", "\n## The rules", "what do you watch"))

        model.queue_replies(build_text_reply("", "refusal"))
        attic.send_message("and now?", conversation="shared")
        assert process_until(runtime, lambda: attic.received[1:])[0]["payload"]["error"] == "refused"
        assert not list_events(runtime, "brain.out"), "a peer request must not start an LLM outage"
        assert '"from": "you", "text": "The key is' in model.calls[-1]["messages"][0]["content"]

        model.queue_replies(
            build_tool_reply(("check_history", {"check": "payroll"}), ("past_incidents", {"check": "web"}))
        )
        barn.send_message("how is it all?", conversation="shared")
        process_until(runtime, lambda: barn.received)
        first, second = model.calls[2:]
        assert [tool["name"] for tool in first["tools"]] == ["check_history"]
        assert "payroll" not in json.dumps(first) and "and now?" not in json.dumps(first)
        assert [block["is_error"] for block in second["messages"][-1]["content"]] == [True, True]
    with runtime.store.read_transaction() as db:
        assert not pause_state.list_paused(db) and not unauthorized.received
        assert {(call.purpose, call.routine) for call in list_calls(db)} == {("peer", True)}


def test_request_loop_stops_at_consecutive_limit(home, configure_runtime, model):
    def send_next_request(agent, _):
        agent.send_message("Thanks! And what else?")

    for name, brain, error in (("attic", "", None), ("barn", "monthly_budget_usd = 0", "budget")):
        runtime = configure_runtime(brain_settings=brain)
        with FakeAgent(home, name, send_next_request) as agent:
            agent.send_message("How are you?")
            [event] = process_until(runtime, partial(list_no_reply_events, runtime, name))
            assert event.data["reason"] == "in a row" and "answers_in_a_row" in explain_reasons(runtime, name)
            assert [envelope["payload"].get("error") for envelope in agent.received] == [error] * 5
    assert len(model.calls) == 5


def list_no_reply_events(runtime, peer):
    return [event for event in list_events(runtime, "peer.silence") if peer in event.subjects]


def test_request_is_answered_once_after_crash_at_any_step(home, configure_runtime, model, monkeypatch):
    runtime, send = configure_runtime(), HubClient.send
    with FakeAgent(home, "attic") as attic:
        attic.send_message("first")
        crash_points = [
            (requests, "call_model", raise_crash),
            (HubClient, "send", raise_crash),
            (HubClient, "send", lambda *args, **kwargs: raise_crash(send(*args, **kwargs))),
        ]
        for crash_point in crash_points:
            with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
                patch.setattr(*crash_point)
                process_until(runtime, lambda: False)
            runtime = configure_runtime()

        attic.send_message("crashes on every attempt")
        for _ in range(requests.MAX_ATTEMPTS):
            with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
                patch.setattr(requests, "call_model", raise_crash)
                process_until(runtime, lambda: False)
        process_until(runtime, lambda: attic.received[1:])
        assert [envelope["payload"].get("error") for envelope in attic.received] == [
            None,
            "too many attempts",
        ]
        assert len(model.calls) == 1

        write_registry(home, attic={})
        attic.send_message("after the permission was withdrawn")
        [event] = process_until(runtime, lambda: list_events(runtime, "peer.silence"))
        assert event.data["reason"] == "not allowed"

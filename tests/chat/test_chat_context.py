"""What the LLM receives with a question, in each conversation and in `pulse ask`."""

import json

import pytest
from chat_harness import open_chat_harness

from fakes.anthropic import FakeAnthropic, build_error_response, build_tool_reply
from prefect_pulse.cli.ask import ask
from prefect_pulse.flows.heartbeat import heartbeat
from prefect_pulse.models.brain.transcript import ToolRequest
from prefect_pulse.models.chat.inbox import Destination
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY, get_utc_now
from prefect_pulse.models.nag.commitments import DueDate
from prefect_pulse.models.notifications.notification import Message
from prefect_pulse.store import events
from prefect_pulse.store.briefing.state import BRIEFING_VARIANTS, LATEST_BRIEFING
from prefect_pulse.tasks.nag.commitments import add_commitment
from prefect_pulse.tasks.notifications.enqueue import enqueue_report
from prefect_pulse.tasks.read_tools.catalogue import build_read_tools
from prefect_pulse.tasks.tools.tool import execute_tool

TOOL_CALLS = [
    ("list_notifications", {}),
    ("list_commitments", {}),
    ("list_events", {}),
    ("explain", {"name": "heartbeat"}),
    ("get_briefing", {}),
]
DIRECT_TEXTS = {"BTC dropped", "Holdings are exposed", "call the dentist", "my salary"}
BRIEFING_TEXTS = {"Biopsy results"}
CHANNEL_TEXTS = {"renew the lease"}
SHARED_CONVERSATION = "C0SHARED1"


@pytest.fixture
def harness(configure, monkeypatch):
    with open_chat_harness("slack", configure, monkeypatch) as harness:
        harness.write_config(heartbeat='[heartbeat]\n[briefing]\nchannel = "ops"')
        yield harness.start()


def send_heartbeat(harness):
    harness.model.queue_replies("STATUS: CHAT_YES\nREASON: Holdings are exposed.\nCONTENT: BTC dropped 8%.")
    harness.collect_posts(heartbeat.fn)


def store_private_data(harness):
    harness.get_reply("remind me to call the dentist tomorrow")
    harness.get_reply("what about my salary?")
    send_heartbeat(harness)
    runtime, now = harness.runtime, get_utc_now()
    with runtime.store.write_transaction() as db:
        LATEST_BRIEFING.put(db, (now, "1 private item"))
        BRIEFING_VARIANTS.put(db, ("1 private item", "Biopsy results"))
        enqueue_report(runtime, db, "briefing", Message(title="Biopsy results"), "ops", scheduled=False)
        destination = Destination(channel="ops")
        add_commitment(
            db, "renew the lease", DueDate(due_at=now - 2 * DAY), now, by="a test", destination=destination
        )
    harness.wait_until_idle()


def find_private_texts(content):
    return {text for text in DIRECT_TEXTS | BRIEFING_TEXTS | CHANNEL_TEXTS if text in content}


def ask_with_every_tool(harness, conversation):
    harness.model.queue_replies(build_tool_reply(*TOOL_CALLS), "Done.")
    harness.get_reply("@pulse what do you know?", conversation=conversation)
    messages = harness.model.calls[-1]["messages"]
    assert not any(block["is_error"] for block in messages[-1]["content"])
    return find_private_texts(json.dumps(messages))


def test_prompt_has_recent_notification_its_reason_and_incidents(harness):
    harness.submit_readings(web="critical")
    send_heartbeat(harness)
    harness.get_reply("why did you tell me about BTC?")
    assert all(text in harness.get_prompt() for text in ("BTC dropped 8%", "Holdings are exposed", '"ended"'))


def test_each_conversation_receives_only_its_own_private_data(harness):
    store_private_data(harness)
    assert ask_with_every_tool(harness, SHARED_CONVERSATION) == set()
    assert not find_private_texts(harness.get_reply("why heartbeat", conversation=SHARED_CONVERSATION))
    assert "BTC dropped" in harness.get_reply("why heartbeat")
    assert ask_with_every_tool(harness, harness.service.channel) == BRIEFING_TEXTS | CHANNEL_TEXTS
    assert ask_with_every_tool(harness, harness.service.direct_conversation) == DIRECT_TEXTS | CHANNEL_TEXTS
    assert "2 days overdue" in json.dumps(harness.model.calls[-1])

    tools = {tool.name: tool for tool in build_read_tools(harness.runtime, include_private=False)}
    requests = (ToolRequest(id="", name=name, input=arguments) for name, arguments in TOOL_CALLS)
    assert not find_private_texts(str([execute_tool(tools, request) for request in requests]))


def test_ask_command_reads_everything_and_reports_failures(harness, capsys):
    store_private_data(harness)
    harness.model.queue_replies(build_tool_reply(*TOOL_CALLS), "The lease is overdue.")
    assert ask("what", "is", "overdue?", json=True) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "The lease is overdue."
    request = json.dumps(harness.model.calls[-1])
    assert find_private_texts(request) == (DIRECT_TEXTS | BRIEFING_TEXTS | CHANNEL_TEXTS) - {"my salary"}
    assert "propose_command" not in request
    for question in (" ", "x" * 8001):
        with pytest.raises(PulseError, match="1 to 8,000 characters"):
            ask(question)
    harness.model.queue_replies(build_error_response(401, "invalid API key"))
    assert ask("anything new?") == 1 and "LLM unavailable:" in capsys.readouterr().err


def test_ask_command_masks_secrets_of_channels(configure):
    with FakeAnthropic() as model:
        configure(f"""
            brain = {{ base_url = "{model.url}", api_key = "{model.key}" }}
            channels.ops = {{ type = "slack", token = "xoxb-70211", channel = "#ops" }}
            [checks]
        """)
        assert ask("why was xoxb-70211 rejected?") == 0
        assert "why was *** rejected?" in json.dumps(model.calls)


def test_reason_of_silent_heartbeat_stays_in_its_conversation(harness):
    harness.get_reply("status")
    harness.model.queue_replies("STATUS: HEARTBEAT_OK\nREASON: I already reported that BTC dropped.")
    heartbeat.fn()
    assert ask_with_every_tool(harness, SHARED_CONVERSATION) == set()
    reply = harness.get_reply("why heartbeat", conversation=SHARED_CONVERSATION)
    assert "found nothing to report" in reply and not find_private_texts(reply)
    assert "BTC dropped" in harness.get_reply("why heartbeat")


def test_prompt_shows_reading_of_stopped_pulse_as_stale(harness):
    harness.simulation.probe_once(web="ok")
    harness.simulation.recorder.flush_states()
    assert ask("is everything fine?") == 0
    assert '"check": "web", "status": "stale"' in harness.get_prompt()
    assert "Pulse is not running" in harness.get_prompt()


def test_why_keeps_gate_reason_after_long_text(harness):
    text = f"{'word ' * 60}\nThe gate was open: web changed."
    with harness.runtime.store.write_transaction() as db:
        events.add_event(db, "heartbeat.done", "heartbeat", text, get_utc_now(), gate="web changed")
    assert "The gate was open: web changed." in harness.get_reply("why heartbeat")


def test_pause_without_unit_names_the_missing_unit(harness):
    assert "with a unit" in harness.get_reply("pause heartbeat for 2") and not harness.model.calls

"""Timed pauses, `run`, and the commands that the LLM proposes."""

import pytest
from chat_harness import SERVICES, open_chat_harness

from fakes.anthropic import build_text_reply, build_tool_reply
from prefect_pulse.deployments.pause_state import StoreDeploymentControl
from prefect_pulse.models.chat.proposals import PROPOSAL_TTL
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import HOUR, MINUTE, get_utc_now
from prefect_pulse.store import inbox, pause_state
from prefect_pulse.tasks.chat.proposals import ProposalCollector
from support.polling import wait_until


@pytest.fixture
def harness(request, configure, monkeypatch):
    with open_chat_harness(getattr(request, "param", "slack"), configure, monkeypatch) as harness:
        yield harness.start()


def request_proposal(harness, command, answer="Shall I?", **options):
    harness.model.queue_replies(build_tool_reply(("propose_command", {"command": command})), answer)
    return harness.get_reply("@pulse I need some quiet this afternoon", **options)


def test_timed_pause_and_run_need_no_llm(harness):
    assert "heartbeat is now paused until" in harness.get_reply("Pause the heartbeat for 2h")
    remaining = harness.read_store(pause_state.get_resume_times)["heartbeat"] - get_utc_now()
    assert harness.paused == ["heartbeat"] and 2 * HOUR - MINUTE < remaining <= 2 * HOUR
    assert "Paused: heartbeat (until " in harness.get_reply("status")
    assert 'write "snooze web 3h"' in harness.get_reply("pause web for 3h")
    assert "there is no deployment 'upkep'" in harness.get_reply("run upkep")
    harness.service.send_message("run the briefing")
    wait_until(lambda: len(harness.service.messages) == 6)
    assert "Running morning-briefing." in harness.service.get_texts()[4]
    harness.service.replay_events()
    harness.wait_until_idle()
    assert len(harness.find_events("digest")) == len(harness.find_events("chat.run")) == 1
    assert not harness.model.calls


def test_run_reports_outcome_if_it_sends_nothing(harness):
    harness.model.default_reply = "STATUS: HEARTBEAT_OK\nREASON: All is calm."
    harness.service.send_message("run heartbeat now")
    wait_until(lambda: len(harness.service.messages) == 2)
    assert "nothing to report: All is calm." in harness.service.get_texts()[1]


@pytest.mark.parametrize("harness", SERVICES, indirect=True)
def test_proposal_runs_once_after_allowed_user_confirms(harness):
    assert "pause heartbeat for 1 hour" in request_proposal(harness, "turn off the heartbeat for an hour")
    post = harness.last_post
    assert harness.service.get_button_labels(post) == ["Confirm", "Cancel"]
    assert not harness.simulate_press("Confirm", post, user=harness.unauthorized_user)
    assert not harness.paused
    harness.stop()
    wait_until(lambda: not harness.service.connected or not harness.is_slack)
    harness.start()
    assert "paused until" in harness.simulate_press("Confirm", post)[0] and harness.paused == ["heartbeat"]
    harness.get_reply("resume heartbeat")
    assert "was already confirmed" in harness.simulate_press("Confirm", post)[0]
    assert not harness.paused and len(harness.find_events("chat.confirmed")) == 1


def test_cancelled_or_expired_proposal_does_not_run(harness):
    request_proposal(harness, "pause heartbeat")
    post = harness.last_post
    assert "Cancelled: pause heartbeat" in harness.simulate_press("Cancel", post)[0]
    assert "was already cancelled" in harness.simulate_press("Confirm", post)[0]
    assert "pause heartbeat" in request_proposal(harness, "pause heartbeat", build_text_reply(""))
    with harness.runtime.store.write_transaction() as db:
        for key, proposal in inbox.PROPOSALS.get_all(db).items():
            created_at = proposal.created_at - PROPOSAL_TTL
            inbox.PROPOSALS.put(db, key, proposal.model_copy(update={"created_at": created_at}))
    assert "has expired" in harness.simulate_press("Confirm", harness.last_post)[0]
    assert not harness.paused


def test_confirmed_command_ignores_its_thread(harness):
    web_alert = harness.submit_readings(web="critical")
    harness.simulation.advance_clock(minutes=1)
    harness.simulation.probe_until_confirmed(db="critical")
    harness.wait_until_idle()
    request_proposal(harness, "ack db restoring", thread=web_alert)
    harness.simulate_press("Confirm", harness.last_post)
    assert harness.get_incident("db").note == "restoring"


def test_forwarded_message_gets_no_proposal(harness):
    options = {"conversation": harness.service.direct_conversation, "attachments": [{"is_share": True}]}
    request_proposal(harness, "pause heartbeat", **options)
    assert not harness.service.get_button_labels(harness.last_post)


def test_proposal_must_be_a_complete_write_command(configure):
    runtime = configure('[heartbeat]\n[checks.web]\ntype = "memory"')

    def build_tool():
        return ProposalCollector(runtime, StoreDeploymentControl(runtime)).build_tool()

    for command in [
        *("status", "ack", "ack wbe", "pause", "snooze 2h", "run restart-web", "run briefing extra"),
        *("approve abc", "approve:abc", "action restart-web", "confirm", "nag done", "nag snooze 2 days"),
        *("nag add taxes", "pause heartbeat\nresume pulse", "ack web \x1b[8m", "ack web password=hunter2222"),
    ]:
        with pytest.raises(PulseError):
            build_tool().function(command=command)
    for command in ["snooze web 2h", "remind me to file taxes by friday", "nag done 3", "run heartbeat"]:
        assert "has not run" in build_tool().function(command=command)
    tool = build_tool()
    tool.function(command="run heartbeat")
    with pytest.raises(PulseError, match="at most one"):
        tool.function(command="pause pulse")

"""Approvals through chat, the status page and the CLI."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from action_harness import APPEND_LINE, build_action_toml, count_executions

from prefect_pulse.cli import action as action_command
from prefect_pulse.models.chat.chat_event import ChatEvent
from prefect_pulse.models.chat.commands import ChatCommand, Verb, parse_command
from prefect_pulse.models.chat.inbox import InboxMessage
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store import actions
from prefect_pulse.tasks.actions.service import ActionService
from prefect_pulse.tasks.operations.actions import approve_from_button
from prefect_pulse.tasks.pipeline import run_pipeline_once
from support.polling import wait_until
from support.simulation import build_http_checks
from support.web_site import serve_site

sys.path.insert(0, str(Path(__file__).parents[1] / "chat"))
from chat_harness import SERVICES, open_chat_harness


@pytest.mark.parametrize("service_name", SERVICES)
def test_button_runs_once_and_only_for_an_allowed_user(service_name, configure, monkeypatch):
    def configure_with_action(toml):
        return configure(toml + build_action_toml(f"{APPEND_LINE}; exit 1", checks=["web"]))

    with open_chat_harness(service_name, configure_with_action, monkeypatch) as chat:
        alert = chat.start().submit_readings(web="error")
        chat.simulate_press("Run restart", alert, user=chat.unauthorized_user)
        assert not chat.read_store(actions.list_active)
        [reply] = chat.simulate_press("Run restart", alert)
        assert "restart is approved by" in reply
        service = ActionService(chat.runtime, lambda names: None)
        service.start()
        try:
            wait_until(lambda: chat.find_events("action.failed"))
            chat.wait_until_idle()
            assert "restart failed" in chat.service.get_texts()[-1]
            assert chat.is_reply_to(chat.last_post, alert)
            assert chat.service.get_button_labels(chat.last_post) == ["Run restart again"]
            assert chat.collect_posts(chat.service.replay_events) == []
            [reply] = chat.simulate_press("Run restart", alert)
            assert "Already approved by" in reply
        finally:
            service.stop()
        assert count_executions(chat.runtime.home) == 1
        [event] = chat.find_events("action.approved")
        assert f"({chat.service.user}) on ops" in event.data["by"]


def test_only_a_recent_press_of_the_action_button_approves(open_incident):
    harness = open_incident()
    payload = harness.notifications[0].message.buttons[-1].action
    for text in ("approve", "approve restart", "/approve shop", payload):
        command = parse_command(text, names=["shop", "restart"], deployments=[])
        assert command is None or command.verb is not Verb.APPROVE
    command = ChatCommand(verb=Verb.APPROVE, target_id=payload.partition(":")[2])
    cases = [("", 0, "its own button"), ("confirm:1", 0, "its own button"), (payload, 10, "press it again")]
    for action, age_minutes, expected in cases:
        sent_at = harness.now - timedelta(minutes=age_minutes)
        event = ChatEvent(key="1", conversation="", user="U1", text=payload, action=action, sent_at=sent_at)
        message = InboxMessage(
            key="1", channel="ops", address="", event=event, received_at=sent_at, command=command
        )
        with harness.runtime.store.write_transaction() as db, pytest.raises(PulseError, match=expected):
            approve_from_button(harness.runtime, db, message, harness.now)


def test_page_shows_the_command_and_requires_a_login(configure):
    toml = build_http_checks("shop") + build_action_toml(["echo", "<b>x</b>"], 'description = "<i>y</i>"')
    with serve_site(configure, toml) as site:
        site.probe_until_confirmed(shop="error")
        page = site.get_page("/incidents/1")
        assert "restart: <i>y</i> echo '<b>x</b>'" in page.text
        [token] = [values["value"] for _, values in page.elements if values.get("name") == "offer"]
        assert site.anonymous_client.post("/actions/approve", data={"offer": token}).status_code == 401
        assert site.post_action("approve", {"Sec-Fetch-Site": "cross-site"}, offer=token).status_code == 403
        assert site.post_action("approve", offer="restart").status_code == 400
        assert not site.find_events("action")
        assert [site.post_action("approve", offer=token).status_code for _ in range(2)] == [303, 303]
        [event] = site.find_events("action")
        assert event.data["by"] == "ada on the status page"
        text = site.get_page("/incidents/1").text
        assert "restart is about to run" in text
        assert "Run restart" not in text


def test_cli_lists_runs_and_verifies_without_pulse_up(configure, pulse):
    check = (
        '[checks.shop]\ntype = "command"\ncommand = "test -e runs.txt"\nnagios = false\nconfirmations = 1\n'
    )
    runtime = configure(check + build_action_toml(f"{APPEND_LINE}; echo restarted"))
    run_pipeline_once(runtime)
    [summary] = map(json.loads, pulse("action", "--json").stdout.splitlines())
    assert summary["offers"] == [{"incident_id": 1, "check": "shop", "attempt": 1}]
    result = pulse("action", "restart")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("restarted\nrestart fixed shop. Approved by ")
    assert "shop has recovered" in result.stderr
    assert count_executions(runtime.home) == 1


def test_cli_approves_as_a_user_without_a_passwd_entry(open_incident, monkeypatch):
    harness = open_incident(build_action_toml("exit 1"))
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(action_command, "install_signal_handlers", lambda: None)
    assert action_command.action("restart") == 1
    [event] = harness.find_events("action.approved")
    assert event.data["by"] == f"UID {os.getuid()} on the command line"

"""What is offered, and which approvals have an effect."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from action_harness import APPEND_LINE, build_action_toml, count_executions
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.blocks.channels.base import DeliveryError
from prefect_pulse.deployments.pool.config_bundle import build_config_bundle
from prefect_pulse.models.actions.formatting import build_approval_button
from prefect_pulse.models.actions.offers import ActionOffer, OfferToken
from prefect_pulse.models.actions.runs import Outcome, RunState
from prefect_pulse.models.actions.settings import Action
from prefect_pulse.models.changes import Change, ChangeKind
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.evidence.findings import convert_change
from prefect_pulse.models.incidents.incident import Incident
from prefect_pulse.store import actions, alerts, incidents
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain.evidence import build_alerts_prompt
from prefect_pulse.tasks.doctor import run_diagnostics
from prefect_pulse.tasks.notifications import delivery_state
from support.simulation import build_http_checks


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('command = "a | b"\nchecks = "shop"', "actions.fix.command: '|' needs a shell"),
        (f'command = "{"a" * 1001}"\nchecks = "shop"', "exceeds 1,000 characters"),
        ('command = "true"', "actions.fix.checks: this key is required"),
        ('command = "true"\nchecks = []', "name at least one check"),
        ('command = "true"\nchecks = "shpo"', "unknown check 'shpo'; did you mean 'shop'"),
        ('command = "true"\nchecks = "shop"\ntimeout = "2h"', "actions.fix.timeout: must be at most 1h"),
        ('command = "true"\nchecks = "shop"\npass_environment = "A=b"', "without a value"),
    ],
)
def test_invalid_action_is_rejected(configure, table, expected):
    with pytest.raises(ConfigError) as raised:
        configure(f"{build_http_checks('shop')}[actions.fix]\n{table}").resolved.validate_all(blocks=False)
    assert expected in str(raised.value)


@given(st.text(min_size=1, max_size=100), st.integers(1, 10**18 - 1), st.integers(1, 999_999))
def test_button_payload_fits_and_round_trips(name, incident_id, attempt):
    now = get_utc_now()
    incident = Incident(
        id=incident_id, check="shop", severity="error", message="", cause="", opened_at=now, notified_at=now
    )
    offer = ActionOffer(name, Action(command="true", checks="shop"), incident, "main", attempt)
    payload = build_approval_button(offer).action
    assert len(payload.encode()) <= 64
    assert OfferToken.parse_text(payload.partition(":")[2]) == offer.token


@given(st.text("0123456789abcdef.-\n ", max_size=60))
def test_token_parser_raises_only_pulse_error(text):
    with suppress(PulseError):
        OfferToken.parse_text(text)


def test_alert_and_prompt_offer_only_the_actions_of_their_check(open_incident):
    harness = open_incident(
        build_action_toml(extra='description = "Restarts the shop."')
        + build_action_toml(name="purge-cache", checks=["blog"])
    )
    [alert] = harness.notifications
    assert [button.label for button in alert.message.buttons if "Run" in button.label] == ["Run restart"]
    for expected in ("Restarts the shop.", "pulse action restart", f"sh -c '{APPEND_LINE}'"):
        assert expected in harness.last_text
    with harness.runtime.store.read_transaction() as db:
        prompt = build_alerts_prompt(harness.runtime, db, alerts.list_for_incidents(db, [1]), harness.now)
    assert '{"action": "restart", "check": "shop", "description": "Restarts the shop."}' in prompt
    assert "purge-cache" not in prompt
    assert APPEND_LINE not in prompt
    harness.runner.advance_runs(harness.now)
    assert harness.execution_count == 0


def test_peer_channel_gets_no_offer(open_incident):
    harness = open_incident(build_action_toml() + '[channels.agent]\ntype = "peer"\npeer = "agent"')
    assert "restart" not in harness.last_text
    assert not any("Run" in button.label for button in harness.notifications[0].message.buttons)


def test_failover_to_peer_omits_command_and_output(open_incident):
    channels = (
        '[channels.ops]\ntype = "terminal"\n[channels.agent]\ntype = "peer"\npeer = "agent"\nchecks = "blog"'
    )
    harness = open_incident(build_action_toml("echo confidential; exit 3") + channels)
    harness.run_action()
    with harness.runtime.store.write_transaction() as db:
        originals = outbox.list_pending(db)
        assert [entry.channel for entry in originals if "confidential" in str(entry.message)] == ["ops"] * 2
        for entry in originals:
            delivery_state.record_failure(entry, DeliveryError("revoked", permanent=True), db, harness.now)
        delivery_state.handle_undeliverable(db, harness.runtime.config, "ops", "", harness.now)
        copies = [copy for entry in originals for copy in outbox.list_by_key(db, entry.key)]
    [text] = [copy.message.to_plain_text() for copy in copies if copy.channel == "agent"]
    assert "shop" in text and "confidential" not in text and "restart" not in text


def test_evidence_omits_command_of_action():
    change = Change(time=get_utc_now(), kind=ChangeKind.ACTION, summary="started", detail="echo confidential")
    assert "confidential" not in repr(convert_change(change, []))


def test_concurrent_approvals_queue_one_run(open_incident):
    harness = open_incident()
    [alert] = harness.notifications
    with ThreadPoolExecutor(100) as pool:
        approvals = list(pool.map(lambda _: harness.press_button(alert), range(100)))
    [run] = [approval.run for approval in approvals if approval.is_new]
    harness.wait_for_outcome(run)
    assert harness.execution_count == 1
    [event] = harness.find_events("action.approved")
    assert event.text == f"ada approved restart for incident #1: sh -c '{APPEND_LINE}'"
    assert (event.data["by"], event.data["action"], event.data["incident_id"]) == ("ada", "restart", 1)


def test_second_run_needs_the_next_attempt(open_incident):
    harness = open_incident(build_action_toml(f"{APPEND_LINE}; exit 3"))
    [alert] = harness.notifications
    first_run = harness.press_button(alert).run
    with pytest.raises(PulseError, match="wait for its result"):
        harness.approve_action(attempt=2)
    harness.wait_for_outcome(first_run)
    assert not harness.press_button(alert).is_new
    assert not harness.approve_action().is_new
    with pytest.raises(PulseError, match="the next attempt of restart is 2, not 3"):
        harness.approve_action(attempt=3)
    assert "pulse action restart --attempt 2" in harness.last_text
    harness.wait_for_outcome(harness.press_button(harness.notifications[-1], "Run restart again").run)
    assert harness.execution_count == 2


def test_button_expires_with_its_incident(open_incident):
    harness = open_incident()
    [alert] = harness.notifications
    harness.probe_until_confirmed(shop="ok")
    assert not harness.notifications[-1].message.buttons
    with pytest.raises(PulseError, match="none is open for shop"):
        harness.approve_action()
    harness.advance_clock(hours=2)
    harness.probe_until_confirmed(shop="error")
    with pytest.raises(PulseError, match="incident #1 of shop has ended"):
        harness.press_button(alert)
    assert harness.press_button(harness.notifications[-1]).run.incident_id == 2


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        (build_action_toml(f"{APPEND_LINE}; true"), "was edited after this offer"),
        (build_action_toml(extra='directory = "/"'), "was edited after this offer"),
        (build_action_toml(checks=["blog"]), "no longer configured for shop"),
        (build_action_toml(name="other"), "no longer configured for shop"),
    ],
)
def test_edit_invalidates_offer_and_approval(open_incident, toml, expected):
    harness = open_incident()
    [alert] = harness.notifications
    run = harness.press_button(alert).run
    harness.write_config(toml)
    with pytest.raises(PulseError, match=expected):
        harness.press_button(alert)
    assert harness.advance_run(run).outcome is Outcome.NOT_RUN
    assert "differs from the one that was approved" in harness.last_text
    assert harness.execution_count == 0


@pytest.mark.parametrize("cause", ["The approval expired", "The incident ended"])
def test_queued_approval_expires(open_incident, cause):
    harness = open_incident()
    run = harness.approve_action().run
    if cause == "The incident ended":
        harness.probe_until_confirmed(shop="ok")
    else:
        harness.advance_clock(minutes=6)
    assert harness.advance_run(run).outcome is Outcome.NOT_RUN
    assert cause in harness.last_text
    assert harness.execution_count == 0


def test_several_incidents_need_a_check_name(open_incident):
    harness = open_incident(build_action_toml(checks=["*"]))
    harness.probe_until_confirmed(blog="error")
    with pytest.raises(PulseError, match="add --check with one of: shop, blog"):
        harness.approve_action()
    assert harness.approve_action(check="blog").run.check == "blog"
    with pytest.raises(PulseError, match="wait for its result"):
        harness.approve_action(check="shop")


def test_only_the_host_of_the_check_starts_the_command(open_incident):
    harness = open_incident(build_action_toml() + '[hosts.alpha]\n[hosts.beta]\nchecks = ["shop"]')
    run = harness.approve_action().run
    for host in ("alpha", ""):
        harness.runtime.host = host
        assert harness.advance_run(run).state is RunState.QUEUED
    harness.runtime.host = "beta"
    assert harness.wait_for_outcome(run).outcome is Outcome.SUCCEEDED


def test_secret_in_command_is_masked_and_not_deployed(open_incident):
    harness = open_incident(build_action_toml(["mysqladmin", "--password", "swordfish42", "flush-hosts"]))
    assert "swordfish42" not in harness.last_text + harness.approve_action().run.model_dump_json()
    with pytest.raises(ConfigError, match=r"actions\.restart\.command: a deployed command must not"):
        build_config_bundle(harness.runtime.resolved, "pool")


def test_runs_are_purged_only_after_their_incident(open_incident):
    harness = open_incident(build_action_toml("exit 1"))
    run = harness.run_action()
    harness.probe_until_confirmed(shop="ok")
    with harness.runtime.store.write_transaction() as db:
        before = harness.now + timedelta(days=1)
        assert actions.purge_runs(db, before) == 0
        incidents.purge_incidents(db, before)
        assert actions.purge_runs(db, before) == 1
    assert harness.get_run(run) is None


def test_doctor_reports_actions_that_cannot_start_and_runs_none(configure):
    tables = [
        build_action_toml(name=name, checks=["disk"], **options)
        for name, options in {
            "valid": {},
            "program": {"script": ["no-such-program"]},
            "script": {"script": ["./pulse.toml"]},
            "directory": {"extra": 'directory = "missing"'},
            "variable": {"extra": 'pass_environment = ["PULSE_UNSET_VARIABLE"]'},
        }.items()
    ]
    home = configure('[checks.disk]\ntype = "disk"\n' + "".join(tables)).home
    statuses = [result.status for result in run_diagnostics(home) if result.subject.startswith("action ")]
    assert statuses == ["ok", "warn", "warn", "warn", "warn"] and count_executions(home) == 0

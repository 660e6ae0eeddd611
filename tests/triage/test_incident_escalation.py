from datetime import timedelta

import pytest

from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.failover import select_failover_channel
from prefect_pulse.store import clock, events
from prefect_pulse.tasks.operations.incidents import acknowledge_incident, snooze_incident
from prefect_pulse.tasks.operations.why import explain_name
from support.simulation import build_http_checks


def build_channel(name, extra=""):
    return f'[channels.{name}]\ntype = "apprise"\nurl = "json://127.0.0.1:1"\n{extra}\n'


def build_config(phone_keys="", checks=None):
    channels = build_channel("phone", f'escalate_after = "15m"\n{phone_keys}') + build_channel("ops")
    return channels + (checks or build_http_checks("site", "db"))


def list_titles(sim, channel):
    notifications = (item for item in sim.alert_notifications if item.channel == channel)
    return [item.message.title.partition(": ")[0] for item in notifications]


def explain_state(sim, name):
    explanation = explain_name(sim.runtime, name, sim.now, deployments=(), last=20)
    return "\n".join([*explanation.reasons, *(event.text for event in explanation.events)])


def test_unacknowledged_incident_escalates_once_across_restart_and_gets_recovery(simulate):
    sim = simulate(build_config())
    sim.probe_until_confirmed(site="critical")
    with sim.runtime.store.write_transaction() as db:
        events.add_event(db, "brain.answered", "site", "Diagnosed: OOM", sim.now, diagnosis="OOM")
    sim.advance_clock(minutes=13)
    assert (list_titles(sim, "ops"), list_titles(sim, "phone")) == (["site is failing"], [])
    assert "escalates to phone in 1 min" in explain_state(sim, "site")
    assert "nobody acknowledged for 15 min" in explain_state(sim, "phone")

    now, sim = sim.now, simulate(build_config())
    sim.now = now
    for _ in range(3):
        sim.advance_clock(minutes=2)
    message = sim.notifications[-1].message
    assert message.severity == "critical" and message.buttons[0].label == "Acknowledge"
    assert "nobody acknowledged it for 15 min" in message.to_plain_text()
    assert "Diagnosis\nOOM" in message.to_plain_text()
    assert "escalates to phone: nobody acknowledged it" in explain_state(sim, "site")
    sim.probe_until_confirmed(site="ok")
    assert list_titles(sim, "phone") == list_titles(sim, "ops") == ["site is failing", "site has recovered"]


@pytest.mark.parametrize("reason", ["acknowledged", "resolved"])
def test_acknowledgement_or_recovery_cancels_escalation(simulate, reason):
    sim = simulate(build_config())
    sim.probe_until_confirmed(site="critical")
    if reason == "acknowledged":
        acknowledge_incident(sim.runtime, "site", now=sim.now)
        sim.advance_clock(minutes=20)
    sim.probe_until_confirmed(site="ok")
    sim.advance_clock(minutes=20)
    assert list_titles(sim, "phone") == []
    assert f"does not escalate to phone: it was {reason}" in explain_state(sim, "site")


def test_delay_starts_when_acknowledged_error_becomes_critical(simulate):
    sim = simulate(build_config())
    sim.probe_until_confirmed(site="error")
    sim.advance_clock(minutes=30)
    acknowledge_incident(sim.runtime, "site", now=sim.now)
    sim.probe_until_confirmed(site="critical")
    sim.advance_clock(minutes=13)
    assert list_titles(sim, "phone") == []
    sim.advance_clock(minutes=2)
    assert list_titles(sim, "phone") == ["site is failing"]


def test_snooze_and_passing_probe_postpone_escalation(simulate):
    sim = simulate(build_config())
    sim.probe_until_confirmed(site="critical")
    snooze_incident(sim.runtime, "site", timedelta(minutes=30), now=sim.now)
    sim.advance_clock(minutes=29)
    assert "when its snooze" in explain_state(sim, "site")
    sim.probe_once(site="ok")
    sim.advance_clock(minutes=2)
    assert list_titles(sim, "phone") == []
    sim.probe_once(site="critical")
    assert list_titles(sim, "phone") == ["site is failing"]


def test_route_keys_select_incidents_and_quiet_hours_defer_errors(simulate):
    quiet_hours = 'quiet_hours = { start = "10:10", end = "11:00" }\n'
    sim = simulate(quiet_hours + build_config('checks = "db"\nseverity = "error"'))
    sim.now = sim.now.replace(hour=10, minute=0)
    sim.probe_until_confirmed(site="critical", db="error")
    sim.advance_clock(minutes=30)
    assert len(list_titles(sim, "ops")) == 2 and list_titles(sim, "phone") == []
    sim.advance_clock(minutes=30)
    assert list_titles(sim, "phone") == ["db is failing"]


@pytest.mark.parametrize("lead_status", ["error", "critical"])
def test_group_escalates_in_one_notification(simulate, lead_status):
    sim = simulate(build_config(checks=build_http_checks("db", "site", "api", extra='service = "shop"')))
    sim.probe_until_confirmed(db=lead_status)
    sim.probe_until_confirmed(db=lead_status, site="critical", api="critical")
    for _ in range(40):
        sim.advance_clock(seconds=30)
    [title] = list_titles(sim, "phone")
    text = "".join(item.message.to_plain_text() for item in sim.notifications if item.channel == "phone")
    assert title.startswith("db is failing") and "site is failing" in text and "api is failing" in text
    sim.probe_until_confirmed(db="ok", site="ok", api="ok")
    assert list_titles(sim, "phone") == [title, "db has recovered"]


@pytest.mark.parametrize(
    ("lead_status", "expected_titles"), [("critical", []), ("error", ["site is failing"])]
)
def test_member_of_acknowledged_incident_escalates_only_once_notified(simulate, lead_status, expected_titles):
    sim = simulate(build_config(checks=build_http_checks("db", "site", extra='service = "shop"')))
    sim.probe_until_confirmed(db=lead_status)
    acknowledge_incident(sim.runtime, "db", now=sim.now)
    sim.probe_until_confirmed(db=lead_status, site="critical")
    sim.advance_clock(minutes=16)
    assert list_titles(sim, "phone") == expected_titles
    for _ in range(3):
        sim.probe_until_confirmed(db="ok", site="critical")
    sim.advance_clock(minutes=16)
    assert "site is failing" in list_titles(sim, "phone")


def test_tiers_escalate_in_order_after_clock_is_set_back(simulate):
    sim = simulate(build_channel("manager", 'escalate_after = "30m"') + build_config())
    sim.probe_until_confirmed(site="critical")
    sim.now -= timedelta(days=1)
    with sim.runtime.store.write_transaction() as db:
        clock.correct_times(db, sim.now, timedelta(days=1))
    sim.advance_clock(minutes=15)
    assert [item.channel for item in sim.notifications] == ["ops", "phone"]
    sim.advance_clock(minutes=15)
    assert [item.channel for item in sim.notifications] == ["ops", "phone", "manager"]


def test_escalation_channel_is_last_failover_target(simulate):
    sim = simulate(build_config() + build_channel("dba", 'checks = "db"'))
    sim.probe_until_confirmed(site="critical")
    assert select_failover_channel(sim.runtime.config, sim.notifications, {"ops"}) == "dba"
    assert select_failover_channel(sim.runtime.config, sim.notifications, {"ops", "dba"}) == "phone"


@pytest.mark.parametrize(
    "toml", [build_channel("phone", 'escalate_after = "5m"'), 'default_channel = "phone"\n' + build_config()]
)
def test_default_channel_cannot_escalate(configure, toml):
    with pytest.raises(ConfigError, match="default channel must receive alerts immediately"):
        configure(toml).resolved.validate_all()

"""External alerts, from payload to notification, and the webhook server that receives them."""

import json
import re
import socket
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.deployments.pause_state import set_deployment_paused
from prefect_pulse.deployments.services.intake import IntakeService
from prefect_pulse.deployments.services.intake_webhooks import WebhookServer
from prefect_pulse.models.config.settings import validate_name
from prefect_pulse.models.intake import payloads
from prefect_pulse.models.intake.payloads import InvalidPayloadError
from prefect_pulse.store import alerts, incidents
from prefect_pulse.tasks.brain.check_tools import build_check_tools
from prefect_pulse.tasks.intake import ingest
from prefect_pulse.tasks.operations.incidents import acknowledge_incident, snooze_incident
from prefect_pulse.tasks.operations.status import get_status
from prefect_pulse.tasks.operations.why import explain_name
from support.polling import find_free_port, wait_until

FIRING, RESOLVED = {"name": "backup", "message": "exit 1"}, {"name": "backup", "status": "Resolved"}
NAME = "webhook/backup"


def build_group(*labels, status="firing", **extra_fields):
    annotations = {"summary": "The disk is full"}
    payload_alerts = [
        {"status": status, "labels": {"alertname": "Disk"} | label_set, "annotations": annotations}
        for label_set in labels
    ]
    return {"version": "4", "status": status, "alerts": payload_alerts, **extra_fields}


@pytest.fixture
def sim(simulate):
    return simulate("[checks]")


def send_payload(sim, body, **options):
    receipt = ingest.ingest_alerts(sim.runtime, body, None, sim.now, **options)
    sim.advance_clock(seconds=2)
    return receipt


def advance_and_reconcile(sim, **duration):
    sim.advance_clock(**duration)
    ingest.reconcile_alerts(sim.runtime, sim.now)
    sim.advance_clock(seconds=2)


def test_external_alert_notifies_once_then_reminds_and_recovers(sim):
    assert [send_payload(sim, FIRING).outcomes for _ in range(3)] == [{"opened": 1}, *[{"unchanged": 1}] * 2]
    advance_and_reconcile(sim, minutes=59)
    assert sim.titles == [f"{NAME} is failing"]
    advance_and_reconcile(sim, minutes=2)
    send_payload(sim, RESOLVED)
    send_payload(sim, RESOLVED)
    assert sim.titles[1:] == [f"{NAME} is still failing", f"{NAME} has recovered"]
    assert len(sim.diagnosis_requests) == 1
    advance_and_reconcile(sim, hours=2)
    assert get_status(sim.runtime, sim.now).checks == {}


def test_snooze_and_acknowledgement_apply_until_escalation(sim):
    send_payload(sim, FIRING)
    snooze_incident(sim.runtime, NAME, timedelta(hours=3), now=sim.now)
    advance_and_reconcile(sim, hours=2)
    assert len(sim.titles) == 1
    advance_and_reconcile(sim, hours=2)
    acknowledge_incident(sim.runtime, NAME, now=sim.now)
    advance_and_reconcile(sim, days=2)
    send_payload(sim, FIRING | {"severity": "CRITICAL"})
    assert sim.titles[1:] == [f"{NAME} is still failing", f"{NAME} got worse"]


def test_incident_survives_restart_and_reload_and_appears_in_diagnostics(sim):
    send_payload(sim, FIRING)
    sim.recorder.prune_checks([], sim.now)
    sim.restart_recorder()
    sim.recorder.prune_checks([], sim.now)
    status = get_status(sim.runtime, sim.now)
    assert (list(status.incidents), status.checks[NAME].reading.message) == ([NAME], "exit 1")
    assert "Incident #1 is open" in str(
        explain_name(sim.runtime, NAME, sim.now, deployments=[], last=5).reasons
    )


def test_llm_tools_return_external_alert_history(sim):
    send_payload(sim, FIRING)
    assert all("exit 1" in tool.function(check=NAME) for tool in build_check_tools(sim.runtime))


def test_flapping_sender_is_rate_limited_and_recovers_after_delay(sim):
    for _ in range(20):
        send_payload(sim, FIRING)
        advance_and_reconcile(sim, seconds=30)
        send_payload(sim, RESOLVED)
        advance_and_reconcile(sim, seconds=30)
    assert len(sim.titles) == 4
    advance_and_reconcile(sim, hours=1)
    assert sim.titles[3:] == [f"{NAME} is flapping", f"{NAME} has recovered"]


def test_stale_incident_is_closed_and_can_open_again(sim):
    send_payload(sim, FIRING)
    advance_and_reconcile(sim, days=6)
    send_payload(sim, FIRING)
    advance_and_reconcile(sim, days=6)
    assert not sim.find_events("incident.abandoned")
    advance_and_reconcile(sim, days=2)
    assert "no update from its sender for 7" in sim.find_events("incident.abandoned")[0].text
    advance_and_reconcile(sim, days=1)
    assert send_payload(sim, FIRING).outcomes == {"opened": 1}


def test_out_of_order_payloads_notify_and_resolve(sim):
    first, second = sim.now - timedelta(seconds=9), sim.now - timedelta(seconds=5)
    send_payload(sim, RESOLVED, sent_at=second)
    assert send_payload(sim, FIRING, sent_at=first).outcomes == {"recovered": 1}
    assert send_payload(sim, FIRING, sent_at=first).outcomes == {"outdated": 1}
    assert sim.titles == [f"{NAME} has recovered, and 1 more"]
    headings = [section.heading for section in sim.notifications[0].message.sections]
    assert headings[-2:] == [f"{NAME} is failing", f"{NAME} has recovered"]
    send_payload(sim, FIRING)
    assert send_payload(sim, RESOLVED, sent_at=second).outcomes == {"outdated": 1}


def test_group_shares_notification_and_alerts_resolve_individually(sim):
    mounts = [{"instance": "nas:9100", "mount": mount, "severity": "warning"} for mount in ("/", "/srv")]
    root, srv = send_payload(sim, build_group(*mounts)).incidents
    assert re.fullmatch(r"alertmanager/Disk/nas:9100/\w{8}", root)
    assert (len(sim.notifications), len(sim.diagnosis_requests), sim.notifications[0].message.severity) == (
        1,
        1,
        "error",
    )
    send_payload(sim, build_group(dict(reversed(mounts[0].items())), status="resolved"))
    assert list(get_status(sim.runtime, sim.now).incidents) == [srv]


def test_later_start_time_opens_new_incident(sim):
    def send_firing(starts_at):
        body = build_group({})
        body["alerts"][0]["startsAt"] = starts_at
        return send_payload(sim, body).incidents["alertmanager/Disk"]

    first = sim.now.isoformat()
    assert send_firing(first) == 1
    acknowledge_incident(sim.runtime, "alertmanager/Disk", now=sim.now)
    sim.advance_clock(hours=5)
    assert send_firing(first) == 1
    second = sim.now.isoformat()
    assert [send_firing(time) for time in (second, first, second, "invalid")] == [2] * 4
    assert sim.titles == ["alertmanager/Disk is failing"] * 2
    assert "started again" in sim.find_events("incident.abandoned")[0].text


def test_uptime_kuma_heartbeats_open_and_resolve_incident(sim):
    def send_heartbeat(status):
        monitor = {"id": 7, "name": "shop", "url": "https://", "type": "port"}
        body = {
            "heartbeat": {"status": status, "msg": "timeout"},
            "monitor": monitor,
            "msg": "[shop] timeout",
        }
        return send_payload(sim, body).outcomes

    assert [send_heartbeat(status) for status in (2, 0, 3, 1)] == [{}, {"opened": 1}, {}, {"recovered": 1}]
    assert sim.titles == ["kuma/shop/7 is failing", "kuma/shop/7 has recovered"]


@pytest.mark.parametrize(
    ("message", "outcome"),
    [("Pulse Testing", "unchanged"), ("[shop] certificate expires in 7 days", "opened")],
)
def test_uptime_kuma_message_without_monitor_alerts_unless_it_is_a_test(sim, message, outcome):
    assert send_payload(sim, {"heartbeat": None, "monitor": None, "msg": message}).outcomes == {outcome: 1}


@pytest.mark.parametrize(
    ("status", "expected"), [("down", "error"), ("CRITICAL", "critical"), ("other", "error"), ("Up", "ok")]
)
def test_plain_alert_fires_unless_status_is_a_recovery(status, expected):
    assert payloads.parse_payload({"name": "x", "status": status}).alerts[0].reading.status == expected


def test_additional_keys_of_plain_alert_become_labels():
    [alert] = payloads.parse_payload(FIRING | {"event": "nightly", "alerts": 2, "token": "abc"}).alerts
    assert alert.reading.data == {"labels": {"event": "nightly", "alerts": "2", "token": "***"}}


def test_alert_name_is_prefixed_with_source():
    assert payloads.parse_payload(build_group({}, orgId=1)).alerts[0].name == "grafana/Disk"
    assert payloads.parse_payload("\ufeff" + json.dumps(build_group({})), "lab").alerts[0].name == "lab/Disk"


def test_secrets_are_masked_in_database_and_notifications(sim, home):
    labels = {"instance": "https://me:hunter2hunter2@nas/", "api_key": "hunter2hunter2"}
    send_payload(sim, build_group(labels))
    send_payload(
        sim, {"name": "password=hunter2hunter2", "message": "token=hunter2hunter2", "labels": labels}
    )
    assert len(sim.notifications) == 2
    assert not any(b"hunter2" in file.read_bytes() for file in home.path.glob("pulse.db*"))


def test_null_in_plain_alert_equals_missing_key():
    nulls = {"severity": None, "message": None, "labels": None}
    assert payloads.parse_payload({"name": "backup"} | nulls) == payloads.parse_payload({"name": "backup"})


@given(st.text(min_size=1).filter(str.isalnum), st.text(max_size=300))
def test_alert_names_are_valid_and_unique(name, rest):
    first, second = (payloads.parse_payload({"name": f"{name}{rest}{end}"}).alerts[0].name for end in "ab")
    assert validate_name(first) != validate_name(second)


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        (b"<html>", "not JSON"),
        (b"[" * 10_000, "not JSON"),
        ([], "a JSON object"),
        ({"title": "x"}, "needs `alerts`"),
        ({"name": "x", "status": ["down"]}, "status: Input should be a valid string"),
        ({"heartbeat": {}, "msg": "x"}, "heartbeat.status"),
        ({"alerts": [{"status": "firing"}]}, "alerts.0.labels"),
        (build_group(*[{}] * 1001), "at most 1000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_payload_is_rejected_and_reported_once(sim, body, expected_error):
    for _ in range(2):
        with pytest.raises(InvalidPayloadError, match=expected_error):
            send_payload(sim, body)
    sim.advance_clock(seconds=2)
    assert sim.titles == ["Pulse needs attention"]


def test_alerts_over_limit_are_rejected_until_capacity_is_free(sim, monkeypatch):
    monkeypatch.setattr(ingest, "MAX_ALERTS", 2)
    a, b, c = ({"instance": name} for name in "abc")
    with pytest.raises(ingest.CapacityExceededError):
        send_payload(sim, build_group(a, b, c, truncatedAlerts=7))
    send_payload(sim, build_group(a, status="resolved"))
    assert send_payload(sim, build_group(b, c)).outcomes == {"unchanged": 1, "opened": 1}
    assert [event.type for event in sim.find_events("intake")] == ["intake.truncated", "intake.full"]


def test_webhook_returns_200_only_after_commit(configure, home):
    runtime, port = configure("[checks]"), find_free_port()
    webhooks = WebhookServer(runtime)
    webhooks.listen_on(port)
    token = (home.path / "intake-token").read_text().strip()
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("grafana", token)) as client:
        for invalid_auth in (None, ("grafana", "wrong")):
            assert client.post("/alerts", json=FIRING, auth=invalid_auth).status_code == 401
        assert client.get("/alerts").status_code == 404
        assert client.post("/alerts/a b", json=FIRING).status_code == 400
        assert client.post("/alerts", content=b" " * (payloads.MAX_BODY_BYTES + 1)).status_code == 413
        set_deployment_paused(runtime, "intake", paused=True, by="a test")
        assert client.post("/alerts", json=FIRING).status_code == 503
        set_deployment_paused(runtime, "intake", paused=False, by="a test")
        with runtime.store.write_transaction() as db:
            db.exec_driver_sql("ALTER TABLE alerts RENAME TO renamed")
        assert client.post("/alerts", json=FIRING).status_code == 503
        with runtime.store.write_transaction() as db:
            assert incidents.list_open_checks(db) == []
            db.exec_driver_sql("ALTER TABLE renamed RENAME TO alerts")
        assert client.post("/alerts/nas", json=FIRING).json()["incidents"] == {"nas/backup": 1}
    webhooks.close()


def test_port_in_use_raises_internal_alert(configure):
    with socket.create_server(("127.0.0.1", 0)) as other:
        runtime = configure(f"[intake]\nport = {other.getsockname()[1]}\n[server]\nport = {find_free_port()}")

        def list_pending_alerts():
            with runtime.store.read_transaction() as db:
                return alerts.list_pending(db)

        service = IntakeService(runtime)
        service.start()
        [alert] = wait_until(list_pending_alerts)
        service.stop()
    assert "change `port` under [intake]" in alert.summary


def test_docs_list_each_deployment_with_its_parameters(configure):
    toml = '[heartbeat]\n[curate]\n[collectors.c]\ntype = "command"\ncommand = ["true"]\n'
    toml += '[modules.m]\nlocations = ["peer/*"]\nquestion_template = "Why?"\n'
    resolved = configure(toml + '[tasks.NAME]\nevery = "1d"\nprompt = "x"').resolved
    lines = (Path(__file__).parents[2] / "docs/api.md").read_text().splitlines()
    for name, deployment in build_deployments(resolved).items():
        flow = deployment.load_flow()
        [row] = (line for line in lines if line.startswith("|") and f"`{flow.name}/{name}`" in line)
        assert set(re.findall(r"`(\w+)`", row)) == set(flow.parameters.properties)

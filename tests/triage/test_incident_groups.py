import random
from datetime import timedelta

import pytest
from starlette.testclient import TestClient

from prefect_pulse.deployments.pause_state import StoreDeploymentControl
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.checks.html_text import extract_page_text
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.evidence.candidates import Candidate, RankedEvidence
from prefect_pulse.models.logs.headlines import format_alert_headline
from prefect_pulse.store import alerts, incidents
from prefect_pulse.tasks import triage
from prefect_pulse.tasks.monitor.probe import ProbeResult
from prefect_pulse.tasks.operations.incident_reports import list_incidents
from prefect_pulse.tasks.operations.incidents import acknowledge_incident, snooze_incident
from prefect_pulse.web.app import WebApplication
from prefect_pulse.web.logins import load_logins
from support.simulation import build_http_checks

SHOP = (
    build_http_checks("site", "api", "db", extra='service = "shop"')
    + build_http_checks("mail")
    + '[checks.app-log]\ntype = "log"\npath = "app.log"\nservice = "shop"\n'
)
TRACE = (
    'Traceback (most recent call last):\n  File "a.py", line 1\npsycopg.OperationalError: connection refused'
)


def add_log_alert(sim):
    alert = Alert(
        key=f"log/{sim.now}",
        check="app-log",
        transition="new",
        severity="error",
        summary="New error pattern",
        headline=format_alert_headline("app-log", TRACE, 37),
        quote=TRACE,
        raised_at=sim.now,
        needs_diagnosis=True,
    )
    with sim.runtime.store.write_transaction() as db:
        alerts.add_alert(db, alert)


def get_text(notification):
    return notification.message.to_plain_text()


def test_log_alert_title_has_exception_and_count(simulate):
    sim = simulate(SHOP)
    add_log_alert(sim)
    sim.advance_clock(seconds=2)
    assert sim.notifications[0].message.title == "app-log: OperationalError: connection refused (37 times)"


def test_log_alert_title_omits_process_and_connection_ids():
    line = "2027/01/08 10:12:56 [error] 21822#21822: *3 connect() failed"
    assert format_alert_headline("nginx", line, 1) == "connect() failed"


def test_html_error_page_is_reduced_to_text():
    page = "<html><title>502 Bad Gateway</title><style>p {}</style><h1>502 Bad Gateway</h1><hr>nginx</html>"
    assert extract_page_text(page) == "502 Bad Gateway nginx"


def test_log_error_waits_for_related_failure_even_in_quiet_hours(simulate):
    sim = simulate('quiet_hours = { start = "22:00", end = "11:00" }\n' + SHOP)
    add_log_alert(sim)
    for _ in range(3):
        sim.probe_once(site="critical", api="error")
    assert (sim.titles, len(sim.diagnosis_requests)) == (["site is failing, and 2 more"], 1)
    assert "OperationalError" in get_text(sim.notifications[0])


def test_later_members_update_post_and_share_reminder_and_recovery(simulate):
    sim = simulate(SHOP)
    sim.probe_until_confirmed(site="critical")
    add_log_alert(sim)
    sim.probe_until_confirmed(api="critical")
    assert (sim.titles, len(sim.diagnosis_requests)) == (["site is failing"], 1)
    assert {(item.purpose, item.parent_id) for item in sim.notifications[1:]} == {("update", 1)}
    [summary] = list_incidents(sim.runtime, sim.now, 10)
    assert summary.member_checks == ["api", "app-log"]

    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(site="critical", api="critical")
    sim.probe_until_confirmed(site="ok", api="ok")
    assert sim.titles[1:] == ["site is still failing", "site has recovered"]
    assert "OperationalError" in get_text(sim.notifications[-1])


def test_higher_severity_new_channel_and_unrelated_failure_notify(simulate):
    channels = '[channels.chat]\ntype = "terminal"\n[channels.dba]\ntype = "terminal"\nchecks = "db"\n'
    sim = simulate(channels + SHOP)
    sim.probe_until_confirmed(site="error", mail="error")
    sim.probe_until_confirmed(db="error")
    sim.probe_until_confirmed(api="critical")
    assert [(item.channel, item.checks) for item in sim.alert_notifications] == [
        ("chat", ("site",)),
        ("chat", ("mail",)),
        ("dba", ("db",)),
        ("chat", ("api",)),
        ("dba", ("api",)),
    ]


def test_member_that_outlasts_lead_is_notified_and_reminded(simulate):
    sim = simulate(SHOP)
    sim.probe_until_confirmed(site="critical", api="error")
    for _ in range(2):
        sim.probe_until_confirmed(site="ok", api="error")
    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(api="error")
    assert sim.titles[1:] == ["site has recovered", "api is failing", "api is still failing"]


def test_acknowledgement_covers_only_members_so_far(simulate):
    sim = simulate(SHOP)
    sim.probe_until_confirmed(site="critical", api="error")
    acknowledge_incident(sim.runtime, None, now=sim.now)
    sim.probe_until_confirmed(db="error")
    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(site="critical", api="error", db="error")
    assert sim.titles[1:] == ["db is failing"]


@pytest.mark.parametrize("action", ["ack", "snooze"])
def test_member_escalation_is_notified_after_ack_or_snooze(simulate, action):
    sim = simulate(SHOP)
    sim.probe_until_confirmed(site="critical", api="error")
    if action == "ack":
        acknowledge_incident(sim.runtime, None, now=sim.now)
    else:
        snooze_incident(sim.runtime, None, timedelta(hours=8), now=sim.now)
    for _ in range(2):
        sim.probe_until_confirmed(site="critical", api="critical")
    assert sim.titles[1:] == ["api got worse"]


def test_quiet_hours_do_not_defer_reminder_of_lead_with_critical_member(simulate):
    sim = simulate('quiet_hours = { start = "10:30", end = "20:00" }\n' + SHOP)
    sim.probe_until_confirmed(site="error")
    sim.probe_until_confirmed(site="error", api="critical")
    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(site="error", api="critical")
    assert sim.titles[2:] == ["site is still failing"]
    assert sim.notifications[-1].message.severity == "critical"


def test_log_error_after_acknowledgement_is_notified_once(simulate):
    sim = simulate(SHOP)
    sim.probe_until_confirmed(site="critical")
    acknowledge_incident(sim.runtime, None, now=sim.now)
    for _ in range(2):
        add_log_alert(sim)
        sim.advance_clock(seconds=2)
    assert [item.purpose for item in sim.notifications] == ["alert", "alert", "update"]


def test_peer_sees_only_its_checks(simulate, monkeypatch):
    peer = '[channels.chat]\ntype = "terminal"\n[channels.bot]\ntype = "peer"\npeer = "bot"\nchecks = "api"\n'
    sim = simulate(peer + SHOP)
    cause = Candidate(kind="log_error", checks=["app-log"], time=sim.now, summary="no such table", score=1)
    monkeypatch.setattr(triage, "collect_evidence", lambda *_: RankedEvidence(candidates=[cause]))
    sim.probe_until_confirmed(site="critical", api="error")
    sim.probe_until_confirmed(site="ok", api="ok")
    assert sim.notifications[0].message.title == "site is failing, and 1 more: app-log: no such table"
    failure, recovery = (item for item in sim.notifications if item.channel == "bot")
    assert (failure.wake_id, recovery.message.title) == (None, "api has recovered")
    assert not any(text in get_text(failure) + get_text(recovery) for text in ("site", "no such table"))


def test_failure_with_another_cause_is_new_incident(simulate):
    sim = simulate(SHOP)
    for cause in ("status 502", "", "status 502", "", "timeout"):
        sim.probe_until_confirmed(
            site=Reading(status="critical", message=cause, cause=cause) if cause else "ok"
        )
    assert sim.titles[2:] == ["site is failing again", "site has recovered", "site is failing"]
    assert sim.notifications[-1].incident_ids == (2,)


def test_crash_after_healthy_minutes_is_diagnosed_and_recovers_promptly(simulate):
    sim = simulate(SHOP)
    for _ in range(3):
        sim.probe_until_confirmed(site="critical")
        sim.probe_until_confirmed(site="ok")
        assert sim.titles[-1] == "site has recovered"
        sim.advance_clock(minutes=5)
    assert len(sim.diagnosis_requests) == 3


@pytest.mark.parametrize("count", [1, 5])
def test_confirmations_setting_is_number_of_probes(simulate, count):
    sim = simulate(build_http_checks("web", extra=f"confirmations = {count}"))
    for _ in range(count):
        assert sim.titles == []
        sim.probe_once(web="error")
    assert sim.titles == ["web is failing"]


@pytest.mark.parametrize("seed", range(5))
def test_every_confirmed_failure_is_notified_or_member_of_notified_incident(simulate, seed):
    rng = random.Random(seed)
    sim = simulate(SHOP + build_http_checks("cart", extra='depends_on = "db"') + build_http_checks("nas"))
    statuses = dict.fromkeys(["site", "api", "db", "cart", "mail", "nas"], "ok")
    for _ in range(15):
        for name in rng.sample(sorted(statuses), rng.randint(1, 3)):
            statuses[name] = rng.choice(["ok", "ok", "error", "critical"])
        for _ in range(2):
            sim.probe_until_confirmed(**statuses)
        notified_ids = {number for item in sim.alert_notifications for number in item.incident_ids}
        with sim.runtime.store.read_transaction() as db:
            open_incidents = {incident.id: incident for incident in incidents.list_open(db)}
        failing = [incident for incident in open_incidents.values() if statuses[incident.check] != "ok"]
        assert len(failing) == sum(status != "ok" for status in statuses.values())
        for incident in failing:
            assert (incident.lead_id or incident.id) in notified_ids & open_incidents.keys()
        sim.advance_clock(minutes=rng.choice([0, 0, 6, 70]))


def test_pages_show_group_as_one_incident_with_cause(simulate, monkeypatch):
    sim = simulate(SHOP)
    cause = Candidate(kind="log_error", checks=["app-log"], time=sim.now, summary="no such table", score=1)
    monkeypatch.setattr(triage, "collect_evidence", lambda *_: RankedEvidence(candidates=[cause]))
    sim.probe_until_confirmed(site="critical", api="error")
    add_log_alert(sim)
    sim.advance_clock(seconds=2)
    application = WebApplication(sim.runtime, StoreDeploymentControl(sim.runtime))
    client = TestClient(application.serve_asgi, "http://127.0.0.1:4280")
    login = next(iter(load_logins(sim.runtime.home).items()))
    for path in ("/", "/incidents", "/incidents/1"):
        page = client.get(path, auth=login).text
        assert all(text in page for text in ("#1 ", "api", "app-log: no such table"))
        assert "#2 api" not in page


@pytest.mark.parametrize(("service_count", "expected_count"), [(3, 3), (4, 0)])
def test_evidence_is_skipped_when_many_incidents_gain_members(
    simulate, monkeypatch, service_count, expected_count
):
    indexes, calls = range(service_count), []
    sim = simulate("".join(build_http_checks(f"a{n}", f"b{n}", extra=f'service = "s{n}"') for n in indexes))
    sim.probe_until_confirmed(**{f"a{index}": "critical" for index in indexes})
    monkeypatch.setattr(triage, "collect_evidence", lambda *arguments: calls.append(arguments))
    sim.probe_until_confirmed(**{f"b{index}": "critical" for index in indexes})
    updated = [item.checks for item in sim.notifications if item.purpose == "update"]
    assert (updated, len(calls)) == ([(f"b{index}",) for index in indexes], expected_count)


def test_incident_that_opens_during_evidence_collection_joins_the_batch_lead(simulate, monkeypatch):
    sim = simulate(SHOP)

    def open_related_incident(*_):
        check, reading = sim.runtime.resolved.checks["db"], Reading(status="critical", message="refused")
        sim.recorder.record_results([ProbeResult("db", check, reading, sim.now)] * check.confirmations)
        return RankedEvidence()

    monkeypatch.setattr(triage, "collect_evidence", open_related_incident)
    sim.probe_until_confirmed(site="critical", api="critical")
    sim.advance_clock(seconds=2)
    assert [(item.purpose, item.checks) for item in sim.notifications] == [
        ("alert", ("site", "api")),
        ("update", ("db",)),
    ]
    with sim.runtime.store.read_transaction() as db:
        assert [incident.lead_id for incident in incidents.list_open(db)] == [None, 1, 1]

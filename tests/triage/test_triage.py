from datetime import timedelta

from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.store import alerts
from prefect_pulse.tasks.operations import incidents
from support.simulation import build_http_checks

APPS = [f"app{number}" for number in range(30)]
HOST_AND_APPS = build_http_checks(*APPS, extra='depends_on = "nas"') + build_http_checks("nas")
TWO_CHANNELS = """
[channels.chat]
type = "terminal"
[channels.pager]
type = "terminal"
severity = "critical"
[channels.dba]
type = "terminal"
checks = "db*"
"""


def get_request_alerts(sim, request):
    with sim.runtime.store.read_transaction() as db:
        return alerts.get_alerts(db, request.alert_ids)


def test_concurrent_related_failures_share_notification_and_diagnosis_request(simulate):
    sim = simulate(build_http_checks("a", "b", extra='service = "shop"'))
    sim.probe_once(a="error")
    sim.probe_once(a="error", b="critical")
    sim.probe_once(a="error", b="critical")
    assert sim.titles == []
    sim.probe_once(b="critical")
    assert (sim.titles, len(sim.diagnosis_requests)) == (["b is failing, and 1 more"], 1)

    sim.probe_until_confirmed(a="ok", b="ok")
    assert sim.titles[1:] == ["b has recovered"]
    assert "a: it is error" in sim.notifications[1].message.to_plain_text()


def test_batch_wait_for_unconfirmed_check_is_bounded(simulate):
    sim = simulate(build_http_checks("a", "b"))
    sim.probe_once(b="error")
    for _ in range(3):
        sim.probe_once(a="error")
    sim.advance_clock(seconds=10)
    [notification] = sim.notifications
    assert notification.not_before - sim.find_events("alert.opened")[0].time == timedelta(seconds=20)


def test_parent_and_dependents_share_notification_with_parent_first(simulate):
    sim = simulate(HOST_AND_APPS)
    all_checks = [*APPS, "nas"]
    sim.probe_until_confirmed(**dict.fromkeys(all_checks, "critical"))
    assert sim.titles == ["nas is failing, with 30 dependent checks"]
    assert all(app in sim.notifications[0].message.to_plain_text() for app in APPS)
    [request] = sim.diagnosis_requests
    assert [alert.check for alert in get_request_alerts(sim, request)] == ["nas", *APPS]

    sim.probe_until_confirmed(**dict.fromkeys(all_checks, "ok"))
    assert sim.titles[1:] == ["nas has recovered"]


def test_dependent_still_failing_notifies_after_parent_recovers(simulate):
    sim = simulate(HOST_AND_APPS)
    sim.probe_until_confirmed(nas="critical", app1="critical", app2="critical")
    sim.probe_until_confirmed(nas="ok")
    assert len(sim.titles) == 2
    sim.probe_until_confirmed(app1="ok", app2="critical")
    assert sim.titles[2:] == ["app2 is failing"]


def test_unknown_parent_does_not_suppress_dependents(simulate):
    sim = simulate(HOST_AND_APPS)
    sim.probe_until_confirmed(nas="unknown")
    sim.probe_until_confirmed(app1="critical")
    assert sim.titles == ["nas can't be checked", "app1 is failing"]


def test_many_failures_produce_one_bounded_notification(simulate):
    names = [f"c{number}" for number in range(300)]
    sim = simulate(build_http_checks(*names))
    sim.probe_until_confirmed(**dict.fromkeys(names, "critical"))
    [notification] = sim.notifications
    assert notification.message.title == "c0 is failing, and 299 more: it is critical"
    assert "and 70 others" in notification.message.to_plain_text()


def test_maintenance_drops_recovered_alerts_and_defers_others(simulate):
    sim = simulate(
        build_http_checks("a", "b", "c")
        + '[maintenance.patch]\nstart = "9am"\nend = "11:00"\ndays = "Mon"\nchecks = ["a", "b"]'
    )
    sim.probe_until_confirmed(a="critical", b="critical", c="critical")
    sim.probe_until_confirmed(a="ok")
    assert sim.titles == ["c is failing"]
    assert "maintenance patch" in sim.find_events("alert.held")[0].text
    sim.advance_clock(hours=1)
    assert sim.titles[1:] == ["b is failing"]


def test_quiet_hours_defer_non_critical_alerts(simulate):
    sim = simulate('quiet_hours = { start = "22:00", end = "11:00" }\n' + build_http_checks("a", "b", "c"))
    sim.probe_until_confirmed(a="error", b="error")
    sim.probe_until_confirmed(b="ok")
    sim.probe_until_confirmed(c="critical")
    assert sim.titles == ["c is failing"]
    sim.advance_clock(hours=1)
    assert sim.titles[1:] == ["a is failing, and 2 more"]
    assert "b has recovered" in sim.notifications[1].message.to_plain_text()
    assert [alert.check for alert in get_request_alerts(sim, sim.diagnosis_requests[1])] == ["a"]


def test_escalation_to_critical_bypasses_quiet_hours(simulate):
    sim = simulate('quiet_hours = { start = "22:00", end = "11:00" }\n' + build_http_checks("a"))
    sim.probe_until_confirmed(a="error")
    sim.probe_until_confirmed(a="critical")
    [notification] = sim.notifications
    assert notification.message.severity is Status.CRITICAL


def test_healthy_check_can_be_snoozed_in_advance(simulate):
    sim = simulate(build_http_checks("a"))
    incidents.snooze_incident(sim.runtime, "a", timedelta(minutes=30), now=sim.now)
    sim.probe_until_confirmed(a="critical")
    assert sim.titles == []
    sim.advance_clock(minutes=30)
    assert sim.titles == ["a is failing"]


def test_alerts_are_routed_by_check_and_severity(simulate):
    sim = simulate(TWO_CHANNELS + build_http_checks("web", "db1"))
    sim.probe_until_confirmed(web="error")
    sim.probe_until_confirmed(db1="critical")
    assert [(notification.channel, notification.checks) for notification in sim.notifications] == [
        ("chat", ("web",)),
        ("pager", ("db1",)),
        ("dba", ("db1",)),
    ]


def test_recovery_is_sent_to_every_notified_channel(simulate):
    sim = simulate(TWO_CHANNELS + build_http_checks("web"))
    for status in ("error", "critical", "ok"):
        sim.probe_until_confirmed(web=status)
    assert {
        notification.channel
        for notification in sim.notifications
        if "recovered" in notification.message.title
    } == {
        "chat",
        "pager",
    }


def test_secrets_in_reading_are_masked_in_events_and_notification(simulate, home):
    sim = simulate(build_http_checks("web"))
    sim.probe_until_confirmed(
        web=Reading(status=Status.ERROR, message="postgres://app:hunter2@db", data={"token": "hunter2"})
    )
    assert "postgres://app:***@db" in sim.notifications[0].message.to_plain_text()
    assert not any(b"hunter2" in file.read_bytes() for file in home.path.glob("pulse.db*"))


def test_critical_dependent_raises_parent_severity_in_quiet_hours(simulate):
    sim = simulate('quiet_hours = { start = "22:00", end = "11:00" }\n' + HOST_AND_APPS)
    sim.probe_until_confirmed(nas="error", app1="critical")
    [notification] = sim.notifications
    assert (sim.titles[0], notification.message.severity) == (
        "nas is failing, with 1 dependent check",
        "critical",
    )


def test_parent_in_recovery_delay_does_not_suppress_dependents(simulate):
    sim = simulate(HOST_AND_APPS)
    for status in ("critical", "ok", "critical", "ok", "critical", "ok"):
        sim.probe_until_confirmed(nas=status)
    sim.probe_until_confirmed(nas="ok", app1="critical")
    assert sim.titles[-2:] == ["nas is flapping", "app1 is failing"]


def test_maintenance_drops_alerts_of_recovered_or_removed_checks(simulate):
    task = '[tasks.t]\nwhen = "status == \'warn\'"\nprompt = "?"\n'
    sim = simulate(
        build_http_checks("a", "b", "c")
        + task
        + '[maintenance.m]\nstart = "2027-01-04 9:00"\nend = "2027-01-04 10:04"'
    )
    sim.probe_until_confirmed(a="critical", b="critical", c="warn")
    sim.recorder.prune_checks(["b", "c"], sim.now)
    for status in ("ok", "critical", *["ok"] * 6):
        sim.probe_until_confirmed(b=status, c="ok")
    assert sim.titles == []

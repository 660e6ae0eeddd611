from datetime import UTC, datetime, timedelta
from itertools import pairwise

import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.incidents.incident import CheckState, ConfirmationState, Transition
from prefect_pulse.models.incidents.transitions import advance_incident
from prefect_pulse.store import incidents
from prefect_pulse.store.metrics import history
from prefect_pulse.tasks.operations.incidents import acknowledge_incident, snooze_incident
from support.simulation import build_http_checks

WEB = build_http_checks("web")


def get_latest_incident(sim, check="web"):
    with sim.runtime.store.read_transaction() as db:
        return incidents.get_latest(db, check)


def test_healthy_check_sends_nothing_and_is_rolled_up_hourly(simulate, now):
    sim = simulate(WEB)
    for _ in range(1440):
        sim.probe_once(web="ok")
        sim.now += timedelta(seconds=58)
    sim.recorder.flush_states()
    assert (sim.notifications, sim.diagnosis_requests, sim.find_events()) == ([], [], [])
    with sim.runtime.store.read_transaction() as db:
        assert [hour.probes for hour in history.list_rollups(db, ["web"], now, sim.now)] == [60] * 24


def test_failure_is_confirmed_on_third_reading(simulate):
    sim = simulate(WEB)
    sim.probe_once(web="critical")
    sim.probe_once(web="critical")
    assert sim.titles == []
    sim.probe_once(web="critical")
    assert sim.titles == ["web is failing"]
    assert len(sim.diagnosis_requests) == 1


def test_transient_failure_is_logged_without_notification(simulate):
    sim = simulate(WEB)
    for status in ("critical", "critical", "ok"):
        sim.probe_once(web=status)
    assert sim.titles == []
    assert "Passed again" in sim.find_events("check")[-1].text


def test_warning_is_logged_once_without_notification(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="warn")
    sim.probe_until_confirmed(web="warn")
    assert (sim.titles, sim.diagnosis_requests, len(sim.find_events("check.warned"))) == ([], [], 1)


def test_severity_setting_overrides_reading_status(simulate):
    sim = simulate(build_http_checks("web", extra='severity = "Warn"'))
    sim.probe_until_confirmed(web="critical")
    assert sim.titles == []


def test_filling_disk_notifies_again_only_when_critical(simulate):
    sim = simulate(WEB)
    for percent in (91, 92, 99, 98, 100, 100):
        status = Status.CRITICAL if percent >= 97 else Status.ERROR
        sim.probe_until_confirmed(web=Reading(status=status, message=f"{percent}% full", parts=("/",)))
        if percent == 92:
            assert (len(sim.titles), len(sim.diagnosis_requests)) == (1, 1)
    assert sim.titles == ["web is failing", "web got worse"]
    assert sim.notifications[1].parent_id == sim.notifications[0].id


def test_new_failing_part_notifies_despite_acknowledgement(simulate):
    def build_failure(*parts):
        return Reading(status=Status.CRITICAL, message=" ".join(parts), parts=parts)

    sim = simulate(WEB)
    sim.probe_until_confirmed(web=build_failure("a"))
    acknowledge_incident(sim.runtime, "web", now=sim.now)
    for parts in ("ab", "a", "ab"):
        sim.probe_until_confirmed(web=build_failure(*parts))
    assert sim.titles == ["web is failing", "web got worse"]

    acknowledge_incident(sim.runtime, "web", now=sim.now)
    sim.probe_until_confirmed(web=build_failure("a"))
    sim.advance_clock(days=2)
    sim.probe_until_confirmed(web=build_failure("a"))
    sim.probe_until_confirmed(web=build_failure("a", "b"))
    assert sim.titles[2:] == ["web got worse"]


def test_status_change_on_every_probe_is_one_flapping_incident(simulate):
    sim = simulate(WEB)
    for tick in range(60):
        sim.probe_once(web=("critical", "ok")[tick % 2])
        sim.advance_clock(seconds=58)
    assert len(sim.notifications) == 1
    assert "flapping" in sim.notifications[0].message.to_plain_text()


def test_status_change_every_minute_is_one_flapping_incident(simulate):
    sim = simulate(WEB)
    for minute in range(60):
        sim.probe_until_confirmed(web=("critical", "ok")[minute % 2])
    assert sim.titles == ["web is failing", "web has recovered", "web is failing again", "web is flapping"]
    assert {notification.incident_ids for notification in sim.notifications} == {(1,)}

    for _ in range(15):
        sim.probe_until_confirmed(web="ok")
    assert sim.titles[4:] == ["web has recovered"]


def test_unknown_status_notifies_once_without_diagnosis(simulate):
    sim = simulate(WEB)
    for _ in range(3):
        sim.probe_until_confirmed(web="unknown")
        sim.advance_clock(days=1)
    assert (sim.titles, sim.diagnosis_requests) == (["web can't be checked"], [])


def test_restart_neither_repeats_alert_nor_loses_recovery(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    sim.restart_recorder()
    sim.probe_until_confirmed(web="critical")
    sim.restart_recorder()
    sim.probe_until_confirmed(web="ok")
    sim.restart_recorder()
    sim.probe_until_confirmed(web="ok")
    assert sim.titles == ["web is failing", "web has recovered"]
    assert sim.notifications[1].message.severity is Status.OK


def test_reminders_back_off_until_acknowledged(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    for _ in range(4 * 24 * 2):
        sim.advance_clock(minutes=30)
        sim.probe_once(web="critical")
    gaps = [round((b.created_at - a.created_at) / timedelta(hours=1)) for a, b in pairwise(sim.notifications)]
    assert gaps == [1, 2, 4, 8, 16, 24, 24]
    assert len(sim.diagnosis_requests) == 1

    acknowledge_incident(sim.runtime, "web", "new disk ordered", now=sim.now)
    sim.advance_clock(days=3)
    sim.probe_until_confirmed(web="critical")
    assert len(sim.notifications) == 8
    assert (get_latest_incident(sim).note, bool(get_latest_incident(sim).acked_at)) == (
        "new disk ordered",
        True,
    )


def test_snooze_does_not_suppress_recovery_or_next_failure(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    snooze_incident(sim.runtime, "web", timedelta(hours=8), now=sim.now)
    sim.probe_until_confirmed(web="ok")
    sim.probe_until_confirmed(web="critical")
    assert sim.titles == ["web is failing", "web has recovered", "web is failing again"]


def test_snooze_expiry_sends_reminder(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    snooze_incident(sim.runtime, "1", timedelta(hours=3), now=sim.now)
    sim.advance_clock(hours=2)
    sim.probe_until_confirmed(web="critical")
    assert len(sim.titles) == 1
    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(web="critical")
    assert sim.titles[1:] == ["web is still failing"]


def test_removing_check_closes_its_incident(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    sim.recorder.prune_checks([], sim.now)
    assert not get_latest_incident(sim).is_open
    assert len(sim.find_events("incident.abandoned")) == 1


reading_streaks = st.lists(
    st.tuples(st.sampled_from(Status), st.integers(1, 15), st.sampled_from([10, 60, 900])), max_size=25
)


@given(reading_streaks, st.sampled_from([Status.OK, Status.CRITICAL]))
def test_incident_converges_to_final_status_after_any_history(history, final):
    now, confirmation, incident, transitions = datetime(2027, 1, 1, tzinfo=UTC), ConfirmationState(), None, []
    for status, repeat_count, gap in [*history, (final, 30, 3600)]:
        for _ in range(repeat_count):
            now += timedelta(seconds=gap)
            reading = Reading(status=status, message="")
            state = CheckState(
                name="c",
                type="",
                every=60,
                reading=reading,
                checked_at=now,
                since=now,
                confirmation=confirmation,
            )
            result = advance_incident(state, incident)
            confirmation, incident = result.confirmation, result.incident
            transitions += [result.transition] * bool(result.transition)

    is_open = False
    for transition in transitions:
        assert is_open != (transition in (Transition.OPENED, Transition.REOPENED))
        is_open = transition is not Transition.RECOVERED
    assert is_open == final.is_failing
    assert not is_open or incident.severity is Status.CRITICAL


def test_acknowledged_incident_notifies_when_status_becomes_unknown(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="error")
    acknowledge_incident(sim.runtime, "web", now=sim.now)
    sim.probe_until_confirmed(web="unknown")
    sim.probe_until_confirmed(web="unknown")
    assert (sim.titles[1:], len(sim.diagnosis_requests)) == (["web can't be checked"], 1)


def test_acknowledged_flapping_notifies_when_it_becomes_outage(simulate):
    sim = simulate(WEB)
    for status in ("error", "ok") * 5:
        sim.probe_once(web=status)
    acknowledge_incident(sim.runtime, "web", now=sim.now)
    for _ in range(10):
        sim.probe_until_confirmed(web="error")
    assert sim.titles[1:] == ["web got worse"]


def test_reminder_uses_current_severity_and_reopening_keeps_note(simulate):
    sim = simulate(WEB)
    sim.probe_until_confirmed(web="critical")
    sim.advance_clock(hours=1)
    sim.probe_until_confirmed(web="error")
    assert sim.notifications[1].message.severity is Status.ERROR
    acknowledge_incident(sim.runtime, "web", "cable", now=sim.now)
    sim.probe_until_confirmed(web="ok")
    sim.probe_until_confirmed(web="error")
    assert (get_latest_incident(sim).note, get_latest_incident(sim).acked_at) == ("cable", None)


def test_unchanged_checks_issue_no_per_check_query(simulate):
    readings = {f"c{number}": "error" if number % 2 else "ok" for number in range(50)}
    sim, statements = simulate(build_http_checks(*readings)), []
    sim.probe_until_confirmed(**readings)
    sa.event.listen(sim.runtime.store._engine, "before_cursor_execute", lambda *call: statements.append(call))
    sim.probe_once(**readings)
    assert 0 < len(statements) < 10

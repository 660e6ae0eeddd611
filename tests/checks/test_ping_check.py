import re
from dataclasses import replace
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_pulse.models.checks.pings import JobState, Ping, PingKind
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, get_utc_now
from prefect_pulse.store import events, incidents
from prefect_pulse.store.checks import pings
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.monitor.service import CheckService
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401
from support.polling import wait_until

CONFIG = """
[checks.it]
type = "ping"
every = "24h"

[checks.site]
type = "http"
url = { env = "NOT_SET_UNDER_CRON" }
"""


def probe_after(probe, delay, **keys):
    return build_check("ping", **keys).run_probe(replace(probe, now=probe.now + delay, saved_state={}))


def record_ping(probe, **fields):
    with probe.store.write_transaction() as db:
        pings.record_pings(db, [("it", Ping(**{"at": probe.now} | fields))])


def test_ping_check_probes_every_minute_and_allows_grace_period(probe):
    assert build_check("ping", every="24h").interval == MINUTE
    record_ping(probe)
    assert probe_after(probe, 26 * HOUR, every="24h").status == "ok"
    reading = probe_after(probe, 27 * HOUR, every="24h")
    assert (reading.status, reading.cause) == ("error", "late")
    assert reading.message == "the last ping came 1 d 3 h ago, expected every 1 d; it is 3 h late"
    assert probe_after(probe, 25 * HOUR, every="24h", grace="30m").status == "error"


def test_wait_for_first_ping_starts_at_first_non_dry_probe(probe):
    assert probe_after(replace(probe, dry_run=True), -9 * DAY, every="24h").status == "ok"
    assert probe_after(probe, 0 * DAY, every="24h").status == "ok"
    assert probe_after(probe, 2 * DAY, every="24h").cause == "never pinged"


def test_weekday_schedule_is_not_late_on_weekend(probe):
    friday = replace(probe, now=probe.now + 4 * DAY, zone=ZoneInfo("Asia/Tokyo"))  # at 19:00 there
    record_ping(friday)
    assert probe_after(friday, 3 * DAY - MINUTE, schedule="0 18 * * 1-5").status == "ok"
    assert probe_after(friday, 3 * DAY + MINUTE, schedule="0 18 * * 1-5").cause == "late"


def test_ping_check_requires_every_or_schedule():
    assert "set exactly one of every" in get_config_error("ping")
    assert "set exactly one of every" in get_config_error("ping", every="1d", schedule="@daily")
    assert "is not a cron schedule" in get_config_error("ping", schedule="61 * * * *")


def test_ping_failure_persists_until_successful_ping(probe, pulse):
    probe.home.config.write_text(CONFIG)
    check, probe = build_check("ping", every="24h"), replace(probe, now=get_utc_now())

    result = pulse("ping", "it", 23, "-m", "rsync failed, password=hunter2")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert "failed with exit 23" in check.run_probe(probe).message
    pulse("ping", "it")
    assert check.run_probe(probe).status == "ok"
    pulse("ping", "it", "--fail")
    assert check.run_probe(probe).cause == "exit 1"
    with probe.store.read_transaction() as db:
        first = events.find_events(db, about="it")[0]
    assert first.text == "The job it failed with exit 23: rsync failed, password=***"


def test_ping_command_rejects_unknown_or_non_ping_check(home, pulse):
    home.config.write_text(CONFIG)
    result = pulse("ping", "itt")
    assert (result.returncode, result.stderr) == (2, "there is no ping check 'itt'; did you mean 'it'?\n")
    assert "of the type http" in pulse("ping", "site").stderr


def test_ping_dated_in_future_is_unknown(probe):
    record_ping(probe, at=probe.now + 720 * HOUR)
    assert probe_after(probe, HOUR, every="24h").status == "unknown"


def test_failure_followed_by_success_is_reported_by_one_probe(probe):
    check = build_check("ping", every="1h")
    record_ping(probe, exit_code=3, output="dumping\ndisk full")
    record_ping(probe, output="done")
    assert check.run_probe(replace(probe, dry_run=True, saved_state={})).status == "ok"
    reading = check.run_probe(probe)
    assert reading.headline == "the job failed with exit 3, 0 s ago (a later run succeeded): disk full"
    assert reading.message.endswith("\nThe output ends:\ndumping\ndisk full")
    assert reading.data["output"] == ["dumping", "disk full"]
    assert check.run_probe(probe).status == "ok"
    assert probe_after(probe, MINUTE, every="1h").status == "ok"


@pytest.mark.parametrize("is_reading_stored", [True, False])
def test_failure_is_reported_again_after_restart_only_if_its_reading_was_lost(simulate, is_reading_stored):
    simulation = simulate('[checks.it]\ntype = "ping"\nevery = "1h"')
    runtime, check = simulation.runtime, simulation.runtime.resolved.checks["it"]

    def create_probe():
        return ProbeContext("it", simulation.now, runtime.home, runtime.store)

    simulation.probe_once(it=check.run_probe(create_probe()))
    record_ping(create_probe(), exit_code=1)
    record_ping(create_probe())
    reading = check.run_probe(create_probe())
    if is_reading_stored:
        simulation.probe_once(it=reading)
        simulation.advance_clock(seconds=30)
        assert simulation.titles == ["it is failing"]
    assert check.run_probe(create_probe()).status == ("ok" if is_reading_stored else "error")


def test_start_without_end_fails_after_grace_even_if_the_job_restarts(probe):
    keys = {"every": "24h", "grace": "10m"}
    record_ping(probe, kind="start")
    assert probe_after(probe, 9 * MINUTE, **keys).message.startswith("running for 9 min; ")
    record_ping(probe, kind="start", at=probe.now + 9 * MINUTE)
    reading = probe_after(probe, 11 * MINUTE, **keys)
    assert reading.message == "the job started 11 min ago and has not finished (grace is 10 min)"
    record_ping(probe, at=probe.now + 12 * MINUTE)
    reading = probe_after(probe, 12 * MINUTE, **keys)
    assert (reading.status, reading.metrics["duration_seconds"], reading.data["running"]) == ("ok", 180, 0)
    later = probe_after(probe, HOUR, **keys)
    assert "duration_seconds" not in later.metrics and later.data["duration_seconds"] == 180


def test_hung_run_fails_although_concurrent_runs_succeed(probe):
    keys = {"every": "1h", "max_duration": "5m"}

    def run_job(run_id, start_minute):
        record_ping(probe, kind="start", run_id=run_id, at=probe.now + start_minute * MINUTE)
        record_ping(probe, run_id=run_id, at=probe.now + (start_minute + 1) * MINUTE)

    record_ping(probe, kind="start", run_id="hung")
    run_job("second", 5)
    reading = probe_after(probe, 7 * MINUTE, **keys)
    assert (reading.cause, reading.data["duration_seconds"]) == ("not finished", 60)
    assert probe_after(probe, 8 * MINUTE, **keys).cause == "not finished"
    run_job("third", 9)
    assert probe_after(probe, 10 * MINUTE, **keys).status == "ok"


def test_run_that_started_in_time_is_not_late_before_max_duration(probe):
    keys = {"schedule": "0 11 * * *", "max_duration": "3h"}
    record_ping(probe, duration_s=60)
    record_ping(probe, kind="start", at=probe.now + HOUR)
    assert probe_after(probe, 3 * HOUR, **keys).status == "ok"
    assert probe_after(probe, 5 * HOUR, **keys).cause == "not finished"


def test_duration_limits_apply_to_each_run_since_the_previous_probe(probe):
    check = build_check("ping", every="1h", min_duration="10s", max_duration="1m")
    for durations_s, expected in [
        ([None], ("warn", "no start ping")),
        ([61], ("error", "too slow")),
        ([], ("error", "too slow")),
        ([2, 30], ("error", "too fast")),
        ([], ("ok", "")),
    ]:
        for duration_s in durations_s:
            record_ping(probe, duration_s=duration_s)
        reading = check.run_probe(probe)
        assert (reading.status, reading.cause) == expected


def test_log_ping_is_evidence_and_does_not_postpone_the_deadline(probe):
    record_ping(probe, output="saved")
    for line in ("step 1", "step 2"):
        record_ping(probe, kind="log", output=line, at=probe.now + 2 * HOUR)
    assert probe_after(probe, 2 * HOUR, every="1h").cause == "late"
    assert build_check("ping", every="1h").inspect_target(probe, "") == (
        "Output of the latest run:\nsaved\n\nOutput of the latest log pings:\n"
        "[2027-01-04 12:00:00 UTC] step 1\n[2027-01-04 12:00:00 UTC] step 2\n"
    )


@pytest.mark.parametrize(
    ("keys", "expected_due"),
    [
        ({"schedule": "30 2 * * *", "timezone": "asia/tokyo"}, "2027-01-04T17:30:00Z"),
        ({"schedule": "Tue..Fri 02:30", "timezone": "Asia/Tokyo"}, "2027-01-04T17:30:00Z"),
        ({"schedule": "Tue *-*-* 02:30 Asia/Tokyo"}, "2027-01-04T17:30:00Z"),
        ({"schedule": "Sat 12:00\r\n\r\nWed *-*-* 08:00\r\n"}, "2027-01-06T08:00:00Z"),
        ({"schedule": "Weekly"}, "2027-01-11T00:00:00Z"),
    ],
)
def test_due_time_follows_cron_or_oncalendar_in_its_time_zone(probe, keys, expected_due):
    assert build_check("ping", **keys).run_probe(probe).data["due"] == expected_due


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "Someday 25:00"}, "or an OnCalendar one"),
        ({"schedule": ""}, "or an OnCalendar one"),
        ({"schedule": "12:00 ../../etc/passwd"}, "or an OnCalendar one"),
        ({"every": "1h", "token": "abc"}, "token: this should be 6 to 200 ASCII characters"),
        ({"every": "1h", "slug": "a/b"}, "slug: expected 1 to 200 characters"),
        ({"every": "1h", "min_duration": "2m", "max_duration": "1m"}, "must not be above max_duration"),
    ],
)
def test_invalid_ping_settings_are_rejected(keys, expected):
    assert expected in get_config_error("ping", **keys)


def test_events_are_limited_but_every_ping_is_counted(probe):
    batch = [("it", Ping(at=probe.now))] * 500 + [("it", Ping(at=probe.now, exit_code=1))] * 500
    with probe.store.write_transaction() as db:
        pings.record_pings(db, [*batch, ("it", Ping(at=probe.now + HOUR))])
        exit_codes = [event.data["exit_code"] for event in events.find_events(db, about="it")]
    assert exit_codes == [0] * 12 + [1] * 108 + [0]
    assert probe_after(probe, HOUR, every="1h").data["ping_count"] == 1001


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(PingKind), st.sampled_from(["", "a", "b"]), st.integers(0, 1))))
def test_job_state_counts_pings_and_keeps_the_latest_failure(sequence):
    state, at, failed_at = JobState(), get_utc_now(), None
    for kind, run_id, exit_code in sequence:
        at += MINUTE
        started = state.started_runs.get(run_id)
        state, run = state.apply_ping(Ping(at=at, kind=kind, run_id=run_id, exit_code=exit_code))
        assert (run is not None) == (kind is PingKind.END)
        if run:
            failed_at = at if exit_code else failed_at
            assert run_id not in state.started_runs
            assert not started or run.duration_s == (at - started.at).total_seconds()
    assert (state.ping_count, state.failure and state.failure.at) == (len(sequence), failed_at)
    assert JobState.model_validate_json(state.model_dump_json()) == state


def test_running_monitor_probes_after_a_ping_from_another_process(configure, store):
    runtime = configure('[checks.it]\ntype = "ping"\nevery = "24h"')
    service = CheckService(runtime)

    def list_open_incidents():
        with store.read_transaction() as db:
            return incidents.list_open(db)

    service.apply_config()
    service.start()
    try:
        service.probe_all_checks()
        for exit_code in (1, 0):
            with store.write_transaction() as db:
                pings.record_pings(db, [("it", Ping(at=get_utc_now(), exit_code=exit_code))])
            wait_until(lambda: len(list_open_incidents()) == exit_code, 20)  # noqa: B023
    finally:
        service.stop()


def test_ping_command_prints_url_and_records_start(probe, pulse):
    probe.home.config.write_text('[checks.it]\ntype = "ping"\nevery = "1h"')
    url = pulse("ping", "it", "--url").stdout
    assert re.fullmatch(r"http://127\.0\.0\.1:4280/ping/[\da-f-]{36}\n", url)
    assert pulse("ping", "it", "--start").returncode == 0
    data = probe_after(probe, 0 * DAY, every="1h").data
    assert (data["running"], data["ping_count"]) == (1, 1)


def test_host_key_suggests_the_icmp_type():
    assert 'use type = "icmp"' in get_config_error("ping", host="127.0.0.1")

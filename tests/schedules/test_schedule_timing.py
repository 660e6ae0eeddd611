import asyncio
from collections import Counter
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect.server.schemas.schedules import CronSchedule

from prefect_pulse import BrainTask, CheckType, PulseBrain
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.deployments.pause_state import apply_enabled_settings, set_deployment_paused
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import DAY, MINUTE, DailyWindow
from prefect_pulse.models.schedules.schedule import build_interval_schedules
from prefect_pulse.store import pause_state

SHANGHAI, COPENHAGEN = ZoneInfo("Asia/Shanghai"), ZoneInfo("Europe/Copenhagen")


def list_prefect_run_times(deployment, start, days, zone):
    """Return the run times that Prefect's scheduler computes."""
    times = []
    for schedule in deployment.schedules:
        rule = CronSchedule(cron=schedule.when, timezone=schedule.timezone)
        times += asyncio.run(rule.get_dates(n=100, start=start, end=start + days * DAY))
    return [timestamp.astimezone(zone) for timestamp in sorted(times)]


def test_first_heartbeat_runs_at_start_of_active_hours(configure):
    hours = 'active_hours = { start = "08:00", end = "23:00", timezone = "Asia/Shanghai" }'
    heartbeat = build_deployments(configure(f'[heartbeat]\nevery = "4h"\n{hours}').resolved)["heartbeat"]
    times = list_prefect_run_times(heartbeat, datetime(2027, 1, 4, 0, 56, tzinfo=SHANGHAI), 1, SHANGHAI)
    assert [timestamp.time() for timestamp in times] == [time(8), time(12), time(16), time(20)]


@pytest.mark.parametrize("start", [(2027, 3, 27), (2027, 10, 30)])
def test_daily_task_runs_once_on_dst_change_days(configure, start):
    resolved = configure(
        'timezone = "Europe/Copenhagen"\n[tasks.nightly]\nat = "02:30"\nprompt = "?"'
    ).resolved
    times = list_prefect_run_times(
        build_deployments(resolved)["nightly"], datetime(*start, tzinfo=COPENHAGEN), 3, COPENHAGEN
    )
    assert list(Counter(timestamp.date() for timestamp in times).values()) == [1, 1, 1]


@given(st.integers(5, 1440), st.integers(0, 1439), st.integers(1, 1439))
def test_interval_runs_are_evenly_spaced_within_active_hours(minutes, start_minute, length):
    start = datetime(2027, 1, 4, tzinfo=UTC) + start_minute * MINUTE
    hours = DailyWindow(start=start.time(), end=(start + length * MINUTE).time())
    schedules = build_interval_schedules(minutes * MINUTE, hours, ZoneInfo("UTC"))
    times = sorted(
        at for schedule in schedules for at in schedule.list_run_times(start - MINUTE, start + DAY - MINUTE)
    )
    assert times == [start + timedelta(minutes=offset) for offset in range(0, length, minutes)]


def test_digests_are_deployed_by_default_and_heartbeat_is_not(configure):
    assert {"morning-briefing", "evening-summary"} <= build_deployments(configure().resolved).keys()
    assert (
        build_deployments(configure("[digests]\nevening = false").resolved)
        .keys()
        .isdisjoint(["evening-summary", "heartbeat"])
    )


def test_pause_state_follows_only_changes_of_enabled(configure, home):
    def is_paused_after(json):
        (home.path / "heartbeat.json").write_text(json)
        runtime = configure()
        apply_enabled_settings(runtime)
        with runtime.store.read_transaction() as db:
            return pause_state.is_paused(db, "heartbeat")

    assert not is_paused_after('{"enabled": true}')
    set_deployment_paused(configure(), "heartbeat", paused=True, by="a test")
    assert is_paused_after('{"enabled": true, "every": "1h"}')
    assert is_paused_after('{"enabled": false}')
    assert not is_paused_after('{"enabled": true}')


@pytest.mark.parametrize(
    ("toml", "expected_error"),
    [
        ('[tasks.t]\nat = "25:00"\nprompt = "?"', "'25:00' is not a time of day"),
        ('[tasks.t]\nat = "8am"\nevery = "1h"\nprompt = "?"', "tasks.t: set exactly one of"),
        ('[tasks.t]\ncron = "61 * * * *"\nprompt = "?"', "tasks.t.cron: '61 * * * *' is not a cron schedule"),
        ('[tasks.t]\nevry = "1h"\nprompt = "?"', "tasks.t.evry: unknown key; did you mean 'every'?"),
        ('[tasks.upkeep]\nat = "8am"\nprompt = "?"', "reserved for a built-in deployment"),
        (
            '[tasks.t]\nat = "8am"\nprompt = "?"\nchannel = "ops"',
            "tasks.t.channel: unknown channel 'ops'",
        ),
        (
            '[heartbeat]\ngate = "dsk"',
            "heartbeat.gate: unknown check or tool 'dsk'; did you mean 'disk'?",
        ),
    ],
)
def test_invalid_schedule_error_names_key(configure, toml, expected_error):
    with pytest.raises(ConfigError) as caught:
        configure(toml).resolved.validate_all(blocks=False)
    assert expected_error in str(caught.value)


@pytest.mark.parametrize(
    ("conversation", "expected"), [("C_HOMELAB", ("lab", "")), ("C_OTHER", ("ops", "C_OTHER"))]
)
def test_python_task_resolves_channel_from_platform_and_conversation(home, conversation, expected):
    slack = '[channels.{}]\ntype = "slack"\nchannel = "{}"\n'
    home.config.write_text(slack.format("ops", "C_OPS") + slack.format("lab", "C_HOMELAB"))
    pulse_brain = PulseBrain()
    destination = {"send_to_platform": "slack", "send_to_channel": conversation}
    pulse_brain.add_brain_task(
        BrainTask("morning", CheckType.SCHEDULED, "Hello", schedule_time="08:00", **destination)
    )
    task = pulse_brain._runtime.resolved.scheduled_tasks["morning"]
    assert (task.channel, task.address) == expected
    assert pulse_brain.get_status()["brain_tasks"] == ["morning"]

import json
from datetime import datetime

import pytest

from prefect_pulse.cli.pause import pause
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, get_utc_now
from prefect_pulse.store import clock, events, pause_state
from prefect_pulse.tasks.pipeline import AlertPipeline
from support.polling import wait_until


def start_timed_pause(store, now):
    with store.write_transaction() as db:
        pause_state.request_change(db, "heartbeat", True, "a test", now, 2 * HOUR)


def is_paused_at(store, now):
    pause_state.resume_expired(store, now)
    with store.read_transaction() as db:
        return pause_state.is_paused(db, "heartbeat")


def test_pause_ends_once_and_is_sent_to_prefect(store, now):
    start_timed_pause(store, now)
    with store.write_transaction() as db:
        pause_state.confirm_change(db, "heartbeat", True)
        pause_state.apply_remote_state(db, "heartbeat", True, now)
    assert [is_paused_at(store, now + minutes * MINUTE) for minutes in (119, 120, 121)] == [
        True,
        False,
        False,
    ]
    with store.read_transaction() as db:
        assert pause_state.get_pending_changes(db) == {"heartbeat": False}
        assert [event.text for event in events.find_events(db, types=["switch"])] == [
            "heartbeat was paused for 2 h from a test.",
            "heartbeat was resumed from the end of its timed pause.",
        ]


@pytest.mark.parametrize("flags", [[True], [False, True]])
def test_later_local_change_cancels_resume(store, now, flags):
    start_timed_pause(store, now)
    with store.write_transaction() as db:
        assert all(pause_state.request_change(db, "heartbeat", flag, "a test", now) for flag in flags)
    assert is_paused_at(store, now + DAY)


def test_later_change_in_prefect_cancels_resume(store, now):
    start_timed_pause(store, now)
    with store.write_transaction() as db:
        pause_state.confirm_change(db, "heartbeat", True)
        for paused in (False, True):
            pause_state.apply_remote_state(db, "heartbeat", paused, now)
    assert is_paused_at(store, now + DAY)


def test_clock_rollback_does_not_extend_pause(store, now):
    start_timed_pause(store, now + DAY)
    with store.write_transaction() as db:
        clock.correct_times(db, now, DAY)
    assert is_paused_at(store, now + HOUR) and not is_paused_at(store, now + 2 * HOUR)


def test_pause_that_expired_during_downtime_ends_at_start(configure):
    runtime, paused_at = configure("[checks]\n[heartbeat]"), get_utc_now() - DAY
    start_timed_pause(runtime.store, paused_at)
    pipeline = AlertPipeline(runtime)
    pipeline.start()
    try:
        wait_until(lambda: not is_paused_at(runtime.store, paused_at))
    finally:
        pipeline.stop()


def test_pause_command_prints_end_and_rejects_invalid_duration(configure, capsys):
    configure("[checks]\n[heartbeat]")
    with pytest.raises(PulseError, match="'2' is not a duration"):
        pause("heartbeat", duration="2")
    pause("heartbeat", duration="2h", json=True)
    until = datetime.fromisoformat(json.loads(capsys.readouterr().out)["until"])
    assert HOUR < until - get_utc_now() <= 2 * HOUR

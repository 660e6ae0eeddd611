import random
from datetime import timedelta

import pytest
import time_machine

from fakes.slack import FakeSlack
from prefect_pulse.deployments import registration
from prefect_pulse.models.brain.errors import ModelErrorReason
from prefect_pulse.models.brain.outages import ModelOutage
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND, get_utc_now
from prefect_pulse.models.notifications.notification import Message, Notification
from prefect_pulse.store import clock, events, incidents, scheduled_runs
from prefect_pulse.store.brain.state import OUTAGE
from prefect_pulse.store.database import named_leases
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.orchestration.client import open_client
from prefect_pulse.tasks.pipeline import AlertPipeline
from prefect_pulse.tasks.runtime.clock_monitor import ClockMonitor
from support.polling import wait_until
from support.simulation import build_http_checks

STEPS = [10 * SECOND, MINUTE, HOUR, 30 * DAY]


class SimulatedClocks:
    def __init__(self, traveller):
        self.traveller, self.elapsed = traveller, timedelta()

    def advance_time(self, duration):
        self.traveller.shift(duration)
        self.elapsed += duration

    def step_wall_clock(self, step):
        self.traveller.shift(step)


@pytest.fixture
def clocks(now, monkeypatch):
    with time_machine.travel(now, tick=False) as traveller:
        clocks = SimulatedClocks(traveller)
        monkeypatch.setattr("prefect_pulse.models.common.clock.monotonic", lambda: clocks.elapsed / SECOND)
        yield clocks


def enqueue_alert(db, channel, delay=timedelta()):
    now = get_utc_now()
    fields = {"key": channel, "channel": channel, "purpose": "alert", "message": Message(title="down")}
    return outbox.enqueue_notification(db, Notification(**fields, created_at=now, not_before=now + delay))


def is_deferred(db, channel):
    return outbox.load_queue(db, channel).get_ready_entry(get_utc_now()) is None


def start_deferral(db, name, duration):
    enqueue_alert(db, name, duration)
    return lambda db: is_deferred(db, name)


def start_retry_after(db, name, duration):
    enqueue_alert(db, name)
    state = outbox.get_channel_state(db, name).with_failure(get_utc_now(), "429", False, duration / SECOND)
    outbox.save_channel_state(db, state)
    return lambda db: is_deferred(db, name)


def start_row_lease(db, name, duration):
    outbox.claim_notification(db, enqueue_alert(db, name), get_utc_now(), duration)
    return lambda db: is_deferred(db, name)


def start_snooze(db, name, duration):
    incidents.SNOOZED_UNTIL.put(db, name, get_utc_now() + duration)
    return lambda db: incidents.SNOOZED_UNTIL.get(db, name) > get_utc_now()


@pytest.mark.parametrize("seed", range(8))
def test_delays_end_on_time_and_schedules_continue_under_clock_steps(store, clocks, seed):
    """No delay exceeds its duration, and only a forward step ends one early."""
    generator, monitor, delays = random.Random(seed), ClockMonitor(store), []
    monitor.check_clock()
    for index in range(25):
        start_delay = generator.choice([start_deferral, start_retry_after, start_row_lease, start_snooze])
        duration = generator.randint(1, 60) * MINUTE
        with store.write_transaction() as db:
            assert scheduled_runs.claim_for_fallback(db, "digest", get_utc_now())
            is_active = start_delay(db, f"delay-{index}", duration)
            delays.append({"is_active": is_active, "ends_at": clocks.elapsed + duration, "is_exact": True})
        step = generator.choice(STEPS) * generator.choice([-1, -1, 0, 1])
        clocks.step_wall_clock(step)
        if generator.random() < 0.3:
            monitor = ClockMonitor(store)  # a restart
        monitor.check_clock()
        clocks.advance_time(generator.randint(1, 600) * SECOND)
        monitor.check_clock()
        with store.read_transaction() as db:
            for delay in delays:
                delay["is_exact"] &= step <= timedelta()
                if clocks.elapsed >= delay["ends_at"]:
                    assert not delay["is_active"](db)
                elif delay["is_exact"]:
                    assert delay["is_active"](db)


@pytest.mark.parametrize("step", [-30 * DAY, -HOUR, HOUR, 30 * DAY])
def test_named_lease_of_dead_holder_expires_after_step(store, clocks, step):
    with store.write_transaction() as db:
        assert named_leases.acquire_lease(db, "lead", "dead")
        clocks.step_wall_clock(step)
        assert named_leases.acquire_lease(db, "lead", "alive")
        assert not named_leases.acquire_lease(db, "lead", "other")


def test_times_from_a_fast_clock_are_corrected_without_a_sample(store, clocks, now):
    clocks.step_wall_clock(30 * DAY)
    outage = ModelOutage(
        since=get_utc_now(),
        until=get_utc_now() + MINUTE,
        backoff=MINUTE,
        initial_reason=next(iter(ModelErrorReason)),
        last_error="overloaded",
        fingerprint="",
    )
    with store.write_transaction() as db:
        notification_id = enqueue_alert(db, "ops", HOUR)
        OUTAGE.put(db, outage)
    clocks.step_wall_clock(-30 * DAY)
    ClockMonitor(store).check_clock()
    with store.read_transaction() as db:
        assert outbox.get_notification(db, notification_id).not_before == now + HOUR
        assert OUTAGE.get(db).until == now + MINUTE


def test_post_in_flight_keeps_its_lease_across_a_correction(store, clocks, now):
    monitor = ClockMonitor(store)
    monitor.check_clock()
    with store.write_transaction() as db:
        outbox.claim_notification(db, notification_id := enqueue_alert(db, "ops"), now, MINUTE)
    clocks.step_wall_clock(-HOUR)
    monitor.check_clock()
    with store.read_transaction() as db:
        assert not outbox.is_lease_lost(db, notification_id, now + MINUTE)


def test_reminder_and_recovery_follow_a_correction(simulate, now):
    simulation = simulate(build_http_checks("site"))
    simulation.advance_clock(days=30)
    simulation.probe_until_confirmed(site="error")
    simulation.now = now
    with simulation.runtime.store.write_transaction() as db:
        clock.correct_times(db, now, 30 * DAY)
    simulation.advance_clock(hours=1)
    simulation.probe_until_confirmed(site="error")
    simulation.probe_until_confirmed(site="ok")
    event_types = [event.type for event in simulation.find_events("alert")]
    assert event_types == ["alert.opened", "alert.reminder", "alert.recovered"]


def test_running_pipeline_retries_delivery_after_clock_is_corrected(configure):
    with FakeSlack() as slack, time_machine.travel(get_utc_now() + 30 * DAY) as traveller:
        runtime = configure(slack.to_toml() + "[checks]")

        def list_events(event_type):
            with runtime.store.read_transaction() as db:
                return events.find_events(db, types=[event_type])

        slack.reject_requests()
        (pipeline := AlertPipeline(runtime)).start()
        try:
            with runtime.store.write_transaction() as db:
                enqueue_alert(db, "ops")
            wait_until(lambda: list_events("notice.retry"))
            traveller.shift(-30 * DAY)
            slack.accept_requests()
            wait_until(lambda: list_events("notice.sent"))
        finally:
            pipeline.stop()
        assert len(list_events("clock.set_back")) == 1


def test_upcoming_prefect_runs_are_reset_after_clock_is_set_back(configure, prefect_api):
    runtime = configure("[checks]")
    with open_client() as client:
        deployment = registration.reconcile_deployments(client, runtime)["pulse"]
        future_time = get_utc_now() + 30 * DAY
        body = {"start_time": future_time.isoformat(), "min_runs": 3}
        client._client.post(f"/deployments/{deployment.id}/schedule", json=body)

        def list_future_runs():
            return [run for run in client.read_flow_runs() if run.expected_start_time >= future_time]

        assert list_future_runs()
        with runtime.store.write_transaction() as db:
            clock.SCHEDULES_OUTDATED.put(db, True)
        updated = registration.reconcile_deployments(client, runtime)["pulse"]
        assert list_future_runs() == []
        assert len(client.read_deployment(updated.id).schedules) == len(deployment.schedules) > 0

"""Flows run exactly once, with or without Prefect."""

import threading
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import time_machine
from prefect.client.schemas.filters import FlowFilter

from fakes.anthropic import FakeAnthropic
from prefect_pulse.deployments.local.daemon import PulseDaemon
from prefect_pulse.deployments.pause_state import set_deployment_paused
from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.deployments.services import fallback
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import events, scheduled_runs
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.orchestration.client import open_client, use_endpoint
from prefect_pulse.tasks.orchestration.environment import Endpoint
from support.database_templates import ensure_prefect_database
from support.polling import find_free_port, wait_until

BRIEFING_TOML = """
timezone = "UTC"
[checks]
[collectors.notes]
type = "markdown"
path = "notes.md"
"""


class FakeLauncher:
    def __init__(self, run_flow=None, *, ready=True):
        self.run_flow, self.ready = run_flow, ready

    def is_ready(self):
        return self.ready


def list_subjects(runtime, event_type):
    with runtime.store.read_transaction() as db:
        return [event.subjects[0] for event in events.find_events(db, types=[event_type])]


def run_scheduler(scheduler, hour, minute):
    with time_machine.travel(datetime(2027, 1, 5, hour, minute, tzinfo=UTC)):
        scheduler.run_iteration()
        for run in scheduler._runs.values():
            run.result(30)


def create_scheduler(runtime, launcher):
    with time_machine.travel(datetime(2027, 1, 5, 7, 0, tzinfo=UTC)):
        return fallback.FallbackScheduler(runtime, launcher)


@pytest.mark.parametrize("prefect_state", ["available", "unavailable", "refusing", "slow"])
def test_on_demand_run_executes_once(configure, monkeypatch, prefect_state):
    monkeypatch.setattr(fallback, "FLOW_START_TIMEOUT_S", 0.5)
    runtime, claims, fallback_done = configure("[checks]"), [], threading.Event()

    def run_flow(name, parameters, run_name, context):
        if prefect_state == "refusing":
            raise httpx.ConnectError("refused")
        if prefect_state == "slow":
            fallback_done.wait()
        claims.append(context.claim())

    launcher = FakeLauncher(run_flow, ready=prefect_state != "unavailable")
    fallback.run_with_fallback(runtime, launcher, "upkeep", {}, "test")
    fallback_done.set()
    expected_claims = {"available": [True], "slow": [False]}.get(prefect_state, [])
    wait_until(lambda: claims == expected_claims)
    assert len(list_subjects(runtime, "upkeep.finished")) == (prefect_state != "available")


def test_failed_fallback_run_is_recorded(configure):
    runtime = configure("[checks]")
    fallback.run_with_fallback(runtime, None, "respond", {"check": "missing"}, "test")
    assert list_subjects(runtime, "run.failed") == ["respond"]


@pytest.mark.parametrize(
    ("ready", "paused", "count"), [(False, False, 1), (True, False, 0), (False, True, 0)]
)
def test_scheduler_sends_briefing_once_during_outage(configure, home, ready, paused, count):
    (home.path / "notes.md").write_text("- [ ] Sign the lease due:2027-01-05\n")
    runtime = configure(BRIEFING_TOML)
    set_deployment_paused(runtime, "briefing", paused=paused, by="a test")
    scheduler = create_scheduler(runtime, FakeLauncher(ready=ready))
    for hour, minute, expected in ((7, 59, 0), (8, 0, count), (8, 6, count), (9, 0, count)):
        run_scheduler(scheduler, hour, minute)
        set_deployment_paused(runtime, "briefing", paused=paused and hour < 8, by="a test")
        with runtime.store.read_transaction() as db:
            assert len(outbox.list_pending(db)) == expected
    assert list_subjects(runtime, "briefing.plain") == ["briefing"] * count


def test_scheduler_skips_run_that_prefect_started_before_outage(configure):
    runtime, launcher = configure('timezone = "UTC"\n[checks]'), FakeLauncher()
    scheduler = create_scheduler(runtime, launcher)
    run_scheduler(scheduler, 8, 0)
    with runtime.store.write_transaction() as db:
        assert scheduled_runs.claim_for_prefect(db, "morning-briefing", datetime(2027, 1, 5, 8, tzinfo=UTC))
    launcher.ready = False
    run_scheduler(scheduler, 8, 5)
    assert list_subjects(runtime, "run.fallback") == []


def test_scheduler_catches_up_once_and_not_again_after_restart(configure):
    runtime = configure('timezone = "UTC"\n[checks]\n[heartbeat]\nevery = "10m"\n[digests]\nmorning = false')
    for _ in range(2):
        run_scheduler(create_scheduler(runtime, FakeLauncher(ready=False)), 11, 5)
    assert list_subjects(runtime, "run.fallback") == ["heartbeat"]


@pytest.mark.timeout(300)
def test_scheduled_task_runs_once_across_real_server_outage(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "OUTAGE_DELAY", timedelta(seconds=1))
    ensure_prefect_database(server_home := Home(tmp_path / "server"))
    endpoint = Endpoint.from_local_port(server_home, find_free_port())
    server = ServerSupervisor(server_home, endpoint)
    for name, value in endpoint.environment.items():
        monkeypatch.setenv(name, value)

    def list_task_run_states():
        with use_endpoint(endpoint), open_client() as client:
            runs = client.read_flow_runs(flow_filter=FlowFilter(name={"any_": ["scheduled-task"]}))
        return [run.state_name for run in runs if run.expected_start_time < due_at + timedelta(days=1)]

    server.start()
    with FakeAnthropic() as llm:
        daemon = None
        try:
            wait_until(server.is_healthy, 120)
            # Intervals count from 2024-01-01, so this one is due exactly once during the test.
            due_at = get_utc_now().replace(microsecond=0) + timedelta(seconds=45)
            schedule = f'every = "{(due_at - datetime(2024, 1, 1, tzinfo=UTC)).total_seconds():.0f}s"'
            runtime = configure(
                f'timezone = "UTC"\n[checks]\n[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n'
                f'[tasks.report]\n{schedule}\nprompt = "Report."\n[tasks.paused]\n{schedule}\nprompt = "No."'
            )
            daemon = PulseDaemon(runtime)
            daemon.start()
            wait_until(lambda: daemon.is_ready() and list_task_run_states() == ["Scheduled"] * 2, 40)
            server.stop()
            set_deployment_paused(runtime, "paused", paused=True, by="a test")
            assert get_utc_now() < due_at

            wait_until(lambda: list_subjects(runtime, "notice.sent"), 90)
            server.start()
            wait_until(lambda: daemon.is_ready() and list_task_run_states() == ["Skipped"], 120)
        finally:
            if daemon:
                daemon.stop()
            server.stop()
    assert [name for name in list_subjects(runtime, "run.fallback") if name in ("report", "paused")] == [
        "report"
    ]
    assert len(llm.calls) == 1

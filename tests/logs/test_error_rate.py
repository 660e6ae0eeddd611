import random
from datetime import UTC

import pytest

from prefect_pulse.models.common.times import MINUTE, SECOND
from prefect_pulse.models.logs.assembler import LogRules
from prefect_pulse.models.logs.evaluation import LogEvaluator
from prefect_pulse.models.notifications.notification import NotificationState
from prefect_pulse.store import incidents, logs
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.logs import files
from prefect_pulse.tasks.logs.replay import LogReplay

CRON_ERROR = "ERROR cron job stalled"


def format_request(time, status=502):
    return f'10.0.0.7 - - [{time:%d/%b/%Y:%H:%M:%S} +0000] "POST /checkout HTTP/1.1" {status} 157'


class LogSimulation:
    """Writes a log, and passes the check's readings to the recorder and triage."""

    def __init__(self, simulate, interval_s, settings):
        self.sim = simulate(f'[checks.app]\ntype = "log"\npath = "app.log"\nevery = {interval_s}\n{settings}')
        self.interval_s, self.saved_state, self.file = interval_s, {}, self.sim.runtime.home.path / "app.log"
        self.file.touch()
        self.run_probe()

    def run_probe(self, lines=()):
        sim, runtime = self.sim, self.sim.runtime
        with self.file.open("a") as stream:
            stream.writelines(f"{line}\n" for line in lines)
        probe = ProbeContext("app", sim.now, runtime.home, runtime.store, saved_state=self.saved_state)
        sim.probe_once(app=runtime.resolved.checks["app"].run_probe(probe))
        sim.advance_clock(seconds=self.interval_s - 2)

    def run_minutes(self, minutes, error_count=0, extra_lines=()):
        probe_count = minutes * 60 // self.interval_s
        for index in range(probe_count):
            count = error_count * (index + 1) // probe_count - error_count * index // probe_count
            self.run_probe([*[format_request(self.sim.now)] * count, *extra_lines])

    def list_incidents(self):
        with self.sim.runtime.store.read_transaction() as db:
            return incidents.list_recent(db, 10)


@pytest.fixture
def create_log(simulate, monkeypatch):
    monkeypatch.setattr(files, "TRACE_WAIT_S", 0)
    return lambda interval_s=60, settings="": LogSimulation(simulate, interval_s, settings)


@pytest.mark.parametrize("interval_s", [10, 60])
def test_sustained_rate_of_known_pattern_opens_and_resolves_incident(create_log, interval_s):
    log = create_log(interval_s)
    log.run_probe([format_request(log.sim.now)])
    log.run_minutes(20 if interval_s == 60 else 1)
    request_count = len(log.sim.diagnosis_requests)
    log.run_minutes(3, 46)
    log.saved_state.clear()  # as after a restart
    log.run_minutes(2, 30)
    (incident,) = log.list_incidents()
    assert incident.is_open
    assert "errors, sustained" in incident.message and "/checkout" in incident.message
    assert len(log.sim.diagnosis_requests) > request_count
    log.run_minutes(5)
    assert [incident.is_open for incident in log.list_incidents()] == [False]


@pytest.mark.parametrize(("first_count", "purpose", "request_count"), [(1, "alert", 2), (15, "update", 1)])
def test_sustained_rate_updates_post_of_its_first_burst(create_log, first_count, purpose, request_count):
    log = create_log()
    log.run_minutes(5)
    log.run_minutes(1, first_count)
    with log.sim.runtime.store.write_transaction() as db:
        outbox.save_progress(db, log.sim.notifications[0], state=NotificationState.SENT)
    log.run_minutes(5, 75)
    *_, opened = (item for item in log.sim.notifications if item.incident_ids)
    assert (opened.purpose, len(log.sim.diagnosis_requests)) == (purpose, request_count)
    assert "errors, sustained" in opened.message.to_plain_text()
    log.run_minutes(8)
    assert log.sim.notifications[-1].parent_id == (opened.parent_id or opened.id)
    assert "recovered" in log.sim.titles[-1]


def test_burst_opens_no_incident(create_log):
    log = create_log()
    log.run_minutes(5)
    log.run_minutes(2, 1000)
    log.run_minutes(5)
    assert log.list_incidents() == []


@pytest.mark.parametrize(
    "settings", ["", 'ignore = "checkout"', "alert_on_rate = false", 'severity = "warn"']
)
def test_muted_ignored_or_disabled_errors_open_no_incident(create_log, settings):
    log = create_log(settings=settings)
    log.run_minutes(4, 1)
    if not settings:
        with log.sim.runtime.store.write_transaction() as db:
            logs.set_muted(db, "app", logs.list_patterns(db, "app")[0].id)
    log.run_minutes(6, 120)
    assert log.list_incidents() == []


def test_frequent_pattern_opens_no_incident_and_hides_no_other(create_log):
    log, generator = create_log(), random.Random(1)
    for _ in range(20):
        log.run_probe([CRON_ERROR] * generator.randint(60, 140))
    log.saved_state.clear()
    log.sim.advance_clock(days=2)
    log.run_minutes(6, extra_lines=[CRON_ERROR] * 100)
    assert log.list_incidents() == []
    log.run_minutes(6, 90, [CRON_ERROR] * 100)
    assert "/checkout" in log.list_incidents()[0].message
    log.run_minutes(6, extra_lines=[CRON_ERROR] * 100)
    assert [incident.is_open for incident in log.list_incidents()] == [False]


def test_surge_of_frequent_pattern_opens_incident(create_log):
    log = create_log()
    log.run_minutes(10, 50)
    log.run_minutes(6, 1200)
    assert [incident.is_open for incident in log.list_incidents()] == [True]


def test_replay_applies_the_same_rule(tmp_path, now):
    times = [now, *(now + 20 * MINUTE + index * 3.9 * SECOND for index in range(46)), now + 60 * MINUTE]
    (file := tmp_path / "access.log").write_text("".join(f"{format_request(time)}\n" for time in times))
    messages = list(LogReplay(file, LogRules((), (), False), LogEvaluator("app"), UTC, now).iter_messages())
    summaries = [alert.summary for message in messages for alert in message.alerts]
    assert summaries[-2:] == ["Sustained rate of 46 errors", "Sustained rate ended after 46 errors"]

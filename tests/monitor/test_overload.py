"""The cost and the order of scheduling when there are many checks or too little CPU."""

import pytest

from prefect_pulse.cli import status
from prefect_pulse.tasks.monitor import scheduler
from prefect_pulse.tasks.monitor.recorder import IncidentRecorder
from prefect_pulse.tasks.monitor.related_checks import RelatedCheckIndex
from prefect_pulse.tasks.monitor.timer_queue import TimerQueue
from support.simulation import build_http_checks

NAMES = [f"c{index:03}" for index in range(150)]


class SchedulerHarness:
    """A scheduler on a manual clock. Each start takes `start_duration_s`."""

    def __init__(self, runtime, monkeypatch):
        self.now, self.start_duration_s, self.finishes_probes = 0, 0, True
        self.started, self.results, self.finishers = [], [], []
        monkeypatch.setattr(scheduler, "monotonic", lambda: self.now)
        monkeypatch.setattr(scheduler, "start_probe", self.start_probe)
        self.scheduler = scheduler.CheckScheduler(runtime, self.results.append, lambda: None)
        self.scheduler.set_checks(runtime.resolved.checks)

    def start_probe(self, runtime, name, check, saved_state, on_result):
        assert not self.scheduler._lock.locked()
        self.now += self.start_duration_s
        self.started.append(name)
        self.finishers.append(lambda: on_result(scheduler.build_timeout_result(name, check)))
        if self.finishes_probes:
            self.finishers.pop()()

    def run_at(self, now):
        self.now = now
        return self.scheduler.run_iteration()


@pytest.fixture
def create_harness(configure, monkeypatch):
    return lambda *names, extra="": SchedulerHarness(
        configure(build_http_checks(*names, extra=extra)), monkeypatch
    )


def test_confirmation_precedes_overdue_routine_probes(create_harness):
    harness = create_harness(*NAMES)
    harness.run_at(0)
    harness.scheduler.schedule_reprobe("c000")
    assert harness.run_at(20) == 0
    assert harness.started == ["c000", *NAMES[: scheduler.MAX_STARTS_PER_ITERATION]]
    assert harness.run_at(20) > 0
    assert harness.started == ["c000", *NAMES]


def test_timeout_counts_from_the_start_of_each_probe(create_harness):
    harness = create_harness("a", "b", "c")
    harness.start_duration_s, harness.finishes_probes = 5, False
    harness.run_at(1)
    assert [result.name for result in harness.results] == ["a"]


def test_routine_probe_that_is_due_during_a_probe_follows_it(create_harness):
    harness = create_harness("a")
    harness.run_at(0)
    harness.finishes_probes, harness.now = False, 55
    harness.scheduler.probe_now(["a"])
    harness.run_at(55)
    harness.run_at(61)
    assert len(harness.started) == 2
    harness.finishes_probes = True
    harness.finishers.pop()()
    for now in (62, 119, 120):
        harness.run_at(now)
    assert len(harness.started) == 4


def test_probe_is_retried_if_its_thread_cannot_start(create_harness, monkeypatch):
    def fail_to_start(*_):
        raise RuntimeError("can't start new thread")

    harness = create_harness("a")
    monkeypatch.setattr(scheduler, "start_probe", fail_to_start)
    with pytest.raises(RuntimeError):
        harness.run_at(0)
    monkeypatch.setattr(scheduler, "start_probe", harness.start_probe)
    harness.run_at(2)
    assert harness.started == ["a"]


def test_timer_queue_reads_only_its_first_items():
    times, reads = dict(enumerate(range(5000))), []
    queue = TimerQueue(lambda item: reads.append(item) or times[item])
    queue.replace_items(times)
    times[0] = 9000
    queue.add_item(0)
    reads.clear()
    assert [queue.pop_due(1), queue.pop_due(1)] == [1, None]
    assert reads == [0, 1, 2]


def test_related_checks_precede_the_host_and_logs_precede_other_checks(configure):
    log = '[checks.{}]\ntype = "log"\npath = "app.log"\nservice = "{}"\n'
    ports = "".join(
        f'[checks.{name}]\ntype = "tcp"\nhost = "127.0.0.1:{port}"\nservice = "{service}"\n'
        for port, (name, service) in enumerate([("a", "wiki"), ("b", "shop"), ("c", "shop")], 1)
    )
    resolved = configure(ports + log.format("y", "wiki") + log.format("z", "shop")).resolved
    index = RelatedCheckIndex(resolved.relations, resolved.checks)
    assert [item.name for item in index.iter_checks("b", include_host=True)] == ["z", "c", "y", "a"]
    assert [item.name for item in index.iter_checks("b", include_host=False)] == ["z", "c"]


def test_startup_table_is_limited(configure, capsys, monkeypatch):
    monkeypatch.setattr(status, "MAX_STARTUP_ROWS", 2)
    runtime = configure(build_http_checks(*NAMES[:5]))
    recorder = IncidentRecorder(runtime)
    recorder.record_results([scheduler.build_timeout_result("c004", runtime.resolved.checks["c004"])])
    status.print_checks(runtime)
    output = capsys.readouterr().out
    assert [name for name in NAMES if name in output] == ["c000", "c001"]
    assert "Not shown: 3 stale" in output

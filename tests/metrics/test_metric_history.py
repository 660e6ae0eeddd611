import random
from collections import defaultdict
from statistics import fmean

import pytest

from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.models.metrics.history import FIVE_MINUTES, floor_time
from prefect_pulse.store.metrics import history
from prefect_pulse.tasks.monitor.probe import ProbeResult
from prefect_pulse.tasks.operations.history import get_metric_history, get_uptime, summarize_metrics
from prefect_pulse.tasks.upkeep import purge_store
from support.simulation import build_http_checks

WEB = build_http_checks("web")


def record_probes(simulation, count, status="ok", interval=MINUTE, **metrics):
    """Record `count` probes, and advance the clock by `interval` after each."""
    check, reading = (
        simulation.runtime.resolved.checks["web"],
        Reading(status=status, message="", metrics=metrics),
    )
    results = [
        ProbeResult("web", check, reading, simulation.now + index * interval) for index in range(count)
    ]
    simulation.recorder.record_results(results)
    simulation.now += count * interval


def get_day_uptime(simulation):
    simulation.recorder.flush_states()
    return get_uptime(simulation.runtime, "web", simulation.now)["24h"]


@pytest.mark.parametrize("seed", range(3))
def test_rollups_equal_samples(simulate, now, seed):
    simulation, generator, expected = simulate(WEB), random.Random(seed), []
    for _ in range(150):
        names = generator.sample(["latency_ms", "size", "load"], generator.randint(0, 3))
        metrics = {name: generator.uniform(-1000, 1000) for name in names}
        status = generator.choice([Status.OK] * 8 + [Status.WARN, Status.CRITICAL])
        expected.append(("web", simulation.now, status, metrics))
        record_probes(simulation, 1, status, generator.randint(1, 130) * SECOND, **metrics)
        if generator.random() < 0.2:
            simulation.recorder.flush_states(include_open=generator.random() < 0.5)
        if generator.random() < 0.03:
            simulation.recorder.flush_states()
            simulation.restart_recorder()
    simulation.recorder.flush_states()

    with simulation.runtime.store.read_transaction() as db:
        samples = history.list_samples(db, "web", now, simulation.now)
        stored = {
            step: history.list_rollups(db, ["web"], now, simulation.now, step)
            for step in (FIVE_MINUTES, HOUR)
        }
    assert samples == expected
    for step, rollups in stored.items():
        assert sum(rollup.probes for rollup in rollups) == len(samples)
        for rollup in rollups:
            members = [sample for sample in samples if floor_time(sample.time, step) == rollup.start]
            assert (rollup.probes, rollup.failures) == (
                len(members),
                sum(item.status.is_failing for item in members),
            )
            values = defaultdict(list)
            for sample in members:
                for name, value in sample.metrics.items():
                    values[name].append(value)
            assert rollup.metrics == pytest.approx(
                {name: fmean(items) for name, items in values.items()}, abs=0.01
            )
            for name, items in values.items():
                assert rollup.get_range(name) == pytest.approx((min(items), max(items), len(items)), abs=0.01)


def test_uptime_is_by_time_and_not_by_probe_count(simulate):
    simulation = simulate(WEB)
    record_probes(simulation, 9)
    record_probes(simulation, 12, "critical", 5 * SECOND)
    record_probes(simulation, 1)
    uptime = get_day_uptime(simulation)
    assert (uptime.up_s, uptime.down_s, uptime.format_percent()) == (540, 60, "90.00%")


def test_first_uptime_is_stored_before_its_rollup_ends(simulate):
    simulation, stored_up_s = simulate(WEB), []
    for _ in range(3):
        record_probes(simulation, 1)
        simulation.recorder.flush_states(include_open=False)
        stored_up_s.append(get_uptime(simulation.runtime, "web", simulation.now)["24h"].up_s)
    assert stored_up_s == [0, 60, 60]


def test_maintenance_is_neither_up_nor_down(simulate):
    simulation = simulate(WEB + '[maintenance.upgrade]\nstart = "10:10"\nend = "10:20"\n')
    record_probes(simulation, 15)
    record_probes(simulation, 5, "critical")
    record_probes(simulation, 11)
    uptime = get_day_uptime(simulation)
    assert (uptime.up_s, uptime.down_s, uptime.maintenance_s, uptime.ratio) == (1200, 0, 600, 1)


def test_unknown_status_restart_and_suspension_have_no_data(simulate):
    simulation = simulate(WEB)
    record_probes(simulation, 5)
    record_probes(simulation, 5, "unknown")
    record_probes(simulation, 6)
    simulation.recorder.flush_states()
    simulation.restart_recorder()
    record_probes(simulation, 6)
    simulation.now += 3 * HOUR
    record_probes(simulation, 6)
    uptime = get_day_uptime(simulation)
    assert (uptime.up_s, uptime.down_s) == (1200, 0)
    assert uptime.get_no_data_s(DAY) > 23 * 3600 - 1200


def test_continuous_monitoring_has_no_missing_data_until_it_stops(simulate):
    simulation = simulate(WEB)
    record_probes(simulation, 24 * 60 + 14)
    simulation.recorder.flush_states(include_open=False)
    record_probes(simulation, 4)
    simulation.recorder.flush_states(include_open=False)
    assert get_uptime(simulation.runtime, "web", simulation.now)["24h"].get_no_data_s(DAY) == 0
    simulation.now += 2 * HOUR
    assert get_day_uptime(simulation).get_no_data_s(DAY) == 2 * 3600 + 60


def test_clock_set_back_counts_no_time_twice(simulate):
    simulation = simulate(WEB)
    record_probes(simulation, 61)
    simulation.recorder.flush_states()
    simulation.now -= 31 * MINUTE
    record_probes(simulation, 31)
    assert get_day_uptime(simulation).up_s == pytest.approx(3600)


@pytest.mark.parametrize("period", [3 * HOUR, 3 * DAY, 90 * DAY])
def test_history_keeps_extremes_at_each_resolution(simulate, period):
    simulation = simulate(WEB)
    record_probes(simulation, 99, latency_ms=10)
    record_probes(simulation, 1, latency_ms=1010)
    simulation.recorder.flush_states()
    total = summarize_metrics(get_metric_history(simulation.runtime, "web", period, simulation.now))
    assert (total.get_range("latency_ms"), total.metrics["latency_ms"]) == (
        (10, 1010, 100),
        pytest.approx(20),
    )
    later = get_metric_history(simulation.runtime, "web", 5 * MINUTE, simulation.now + 10 * MINUTE)
    assert later.points == []


def test_upkeep_applies_retention_of_each_resolution(simulate, now):
    simulation = simulate('keep = "100d"\n' + WEB)
    ages = [101 * DAY, 31 * DAY, 29 * DAY, 49 * HOUR, 47 * HOUR]
    for age in ages:
        simulation.now = now - age
        record_probes(simulation, 1, latency_ms=1)
    simulation.recorder.flush_states()
    purge_store(simulation.runtime, now)
    since = now - 200 * DAY
    with simulation.runtime.store.read_transaction() as db:
        assert [now - sample.time for sample in history.list_samples(db, "web", since, now)] == ages[4:]
        for step, expected in ((FIVE_MINUTES, ages[2:]), (HOUR, ages[1:])):
            assert [
                now - item.start for item in history.list_rollups(db, ["web"], since, now, step)
            ] == expected

from dataclasses import replace

import pytest

from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.times import HOUR, MINUTE
from prefect_pulse.models.metrics.history import Rollup, aggregate_rollups
from prefect_pulse.store.metrics import history
from prefect_pulse.store.metrics.merged_hours import list_merged_hours


@pytest.mark.parametrize("step", [HOUR / 2, 1.5 * HOUR, 4 * HOUR, 49 * HOUR])
def test_sql_merge_equals_aggregate_rollups(store, now, step):
    rollups = []
    for index in (*range(60), *range(90, 200)):
        time, status = now - index * 40 * MINUTE, list(Status)[index % 31 % 5]
        metrics = {"latency_ms": index % 17 - 3.5} | ({'free "/é"': index} if index % 11 == 0 else {})
        durations = {"up_s": 200, "down_s": index % 3, "maintenance_s": index % 2}
        rollups.append(Rollup("a", time, time, 1, int(status.is_failing), status, metrics, **durations))
    with store.write_transaction() as db:
        history.merge_rollups(db, [*rollups, Rollup("b", now, now, 1, metrics={"latency_ms": 999})])
        since = now - 100.5 * HOUR
        hours = history.list_rollups(db, ["a"], since, now)
        expected = aggregate_rollups([hour for hour in hours if hour.last_at >= since], step)
        actual = aggregate_rollups(list_merged_hours(db, "a", since, now, step), step)
    assert actual == [replace(rollup, metrics=pytest.approx(rollup.metrics)) for rollup in expected]

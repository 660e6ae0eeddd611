from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import SECOND
from prefect_pulse.store import alerts
from prefect_pulse.tasks.monitor.probe import ProbeResult
from prefect_pulse.tasks.monitor.result_buffer import ResultBuffer
from prefect_pulse.tasks.monitor.service import MAX_PENDING_RESULTS, CheckService
from support.simulation import build_http_checks

OK, ERROR = Reading(status=Status.OK, message="up"), Reading(status=Status.ERROR, message="down")


def test_short_outage_is_alerted_after_buffer_overflow(configure, now):
    runtime = configure(build_http_checks("site"))
    service, check = CheckService(runtime), runtime.resolved.checks["site"]
    service.apply_config(paused=True)
    for index, reading in enumerate([ERROR] * 3 + [OK] * (MAX_PENDING_RESULTS + 1)):
        service._enqueue_result(ProbeResult("site", check, reading, now + index * SECOND))
    assert len(service._results) <= MAX_PENDING_RESULTS
    service.stop()
    with runtime.store.read_transaction() as db:
        assert [alert.transition for alert in alerts.list_pending(db)] == ["opened", "recovered"]


def test_failing_and_flapping_checks_do_not_evict_another_outage(now):
    buffer = ResultBuffer(100)
    for _ in range(3):
        buffer.add_result(ProbeResult("site", None, ERROR, now))
    for index in range(1000):
        buffer.add_result(ProbeResult("down", None, ERROR, now))
        buffer.add_result(ProbeResult("flapping", None, (OK, ERROR)[index % 2], now))
    assert len(buffer) <= 100
    assert [result.name for result in buffer.take_batch(4)] == ["site", "site", "site", "down"]

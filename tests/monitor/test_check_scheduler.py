import threading
from dataclasses import replace

import pytest

from prefect_pulse import PulseCheck
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.store import alerts
from prefect_pulse.store.checks import states
from prefect_pulse.tasks.monitor.service import CheckService
from support.polling import wait_until


@pytest.fixture
def run_checks(configure):
    services = []

    def run_checks(*checks):
        runtime = configure("[checks]")
        extensions = runtime.resolved.extensions
        for check in checks:
            extensions = extensions.with_check(check)
        runtime.resolved = replace(runtime.resolved, extensions=extensions)
        services.append(CheckService(runtime))
        services[-1].apply_config()
        services[-1].start()
        return runtime

    yield run_checks
    for service in services:
        service.stop()


def list_pending_alerts(runtime):
    with runtime.store.read_transaction() as db:
        return alerts.list_pending(db)


def test_hanging_check_alerts_once_as_unknown_and_blocks_no_other(run_checks):
    release, entered, ticks = threading.Event(), [], []

    def block_forever():
        entered.append(1)
        release.wait()
        return {"status": "ok"}

    runtime = run_checks(
        PulseCheck("stuck", block_forever, interval_seconds=0.1, timeout_seconds=0.1),
        PulseCheck("fine", lambda: ticks.append(1) or {"status": "ok"}, interval_seconds=0.05),
    )
    wait_until(lambda: list_pending_alerts(runtime) and len(ticks) > 30)
    [alert] = list_pending_alerts(runtime)
    assert (alert.check, alert.severity, len(entered)) == ("stuck", Status.UNKNOWN, 1)
    assert "did not return" in alert.summary

    release.set()
    wait_until(lambda: len(list_pending_alerts(runtime)) == 2)
    assert list_pending_alerts(runtime)[1].transition == "recovered"


def test_raising_check_is_unknown_with_exception_name(run_checks):
    runtime = run_checks(PulseCheck("broken", lambda: {}["nope"], interval_seconds=0.05))
    [alert] = wait_until(lambda: list_pending_alerts(runtime))
    assert alert.severity is Status.UNKNOWN
    assert "KeyError" in alert.summary


def test_failure_triggers_immediate_probe_of_dependency(run_checks):
    shared_result = {"status": "ok"}
    runtime = run_checks(
        PulseCheck("host", lambda: shared_result, interval_seconds=3600),
        PulseCheck("app", lambda: shared_result, interval_seconds=0.05, depends_on="host"),
    )

    def get_host_state():
        with runtime.store.read_transaction() as db:
            return states.get_states(db).get("host")

    wait_until(get_host_state)
    shared_result["status"] = "error"
    wait_until(lambda: get_host_state().confirmation.unconfirmed)

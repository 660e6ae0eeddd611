import sqlite3
import threading
from contextlib import closing, contextmanager
from queue import SimpleQueue

import pytest
import sqlalchemy as sa

from prefect_pulse.models.checks.pings import Ping
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import alerts
from prefect_pulse.store.checks import pings
from prefect_pulse.tasks.monitor.probe import get_probe_timeout_s, start_probe
from prefect_pulse.tasks.monitor.recorder import IncidentRecorder
from prefect_pulse.tasks.monitor.service import CheckService
from support.polling import wait_until

LOG = '[checks.it]\ntype = "log"\npath = "app.log"\nevery = "0.05s"\n'


@pytest.fixture
def create_prober(configure, home, monkeypatch):
    """Return a factory of the runtime and a function that probes its only check as the scheduler does."""
    monkeypatch.delenv("PULSE_DATABASE_URL", raising=False)  # the faults here are SQLite's
    (home.path / "app.log").touch()

    def create_prober(toml):
        runtime, saved_state, results = configure(toml), {}, SimpleQueue()

        def run_probe():
            start_probe(runtime, "it", runtime.resolved.checks["it"], saved_state, results.put)
            return results.get(timeout=get_probe_timeout_s(runtime.resolved.checks["it"]) + 5).reading

        return runtime, run_probe

    return create_prober


@contextmanager
def fail_statements(runtime, statement):
    """Make each SQL statement that starts with `statement` raise a database error."""

    def replace_statement(_connection, _cursor, sql, parameters, *_):
        return ("SELECT broken", ()) if sql.startswith(statement) else (sql, parameters)

    sa.event.listen(runtime.store._engine, "before_cursor_execute", replace_statement, retval=True)
    try:
        yield
    finally:
        sa.event.remove(runtime.store._engine, "before_cursor_execute", replace_statement)


def list_quotes(runtime):
    with runtime.store.read_transaction() as db:
        return [alert.quote or alert.summary for alert in alerts.list_pending(db)]


def test_outage_is_detected_without_log_alert_or_lost_line(create_prober, home, monkeypatch):
    monkeypatch.setattr("prefect_pulse.tasks.runtime.periodic_worker.ERROR_RETRY_DELAY_S", 0.05)
    runtime, run_probe = create_prober(LOG)
    run_probe()
    service = CheckService(runtime)
    with fail_statements(runtime, "INSERT"):
        (home.path / "app.log").write_text("ERROR pump stalled\nINFO next\n")
        service.apply_config()
        service.start()
        wait_until(lambda: service.loops[1].last_error and len(service._results) > 4)
        assert service.list_failing() == []
    wait_until(lambda: list_quotes(runtime))
    service.stop()
    assert list_quotes(runtime) == ["ERROR pump stalled"]


def test_locked_database_is_not_reported_as_log_timeout(create_prober, home):
    runtime, run_probe = create_prober(LOG + 'timeout = "0.3s"')
    wait_until(lambda: run_probe().status == "ok")
    with closing(sqlite3.connect(home.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        (home.path / "app.log").write_text("ERROR pump stalled\nINFO next\n")
        assert run_probe().status == "warn"
    wait_until(lambda: run_probe().data.get("errors"))
    assert list_quotes(runtime) == ["ERROR pump stalled"]


@pytest.mark.parametrize(("exit_code", "status"), [(0, "ok"), (1, "error")])
def test_ping_check_keeps_status_during_outage(create_prober, exit_code, status):
    runtime, run_probe = create_prober('[checks.it]\ntype = "ping"\nevery = "1h"')
    with runtime.store.write_transaction() as db:
        pings.record_pings(db, [("it", Ping(at=get_utc_now(), exit_code=exit_code))])
    run_probe()
    with fail_statements(runtime, ""):
        reading = run_probe()
    assert reading.status == status and "database is unavailable" in reading.message


def test_database_error_at_first_ping_probe_needs_confirmation(create_prober):
    runtime, _ = create_prober('[checks.it]\ntype = "ping"\nevery = "1h"')
    results, recorder = SimpleQueue(), IncidentRecorder(runtime)
    with fail_statements(runtime, "INSERT"):
        start_probe(runtime, "it", runtime.resolved.checks["it"], {}, results.put)
        result = results.get(timeout=30)
    assert result.reading.status == "unknown"
    recorder.record_results([result])
    assert list_quotes(runtime) == []
    recorder.record_results([result, result])
    assert list_quotes(runtime) == [result.reading.message]


def test_stalled_probes_share_one_test_write(create_prober):
    runtime, run_probe = create_prober('[checks.it]\ntype = "ping"\nevery = "1h"\ntimeout = "0.1s"')
    with runtime.store.write_transaction():
        run_probe()
        threads = set(threading.enumerate())
        assert [run_probe().status for _ in range(3)] == ["unknown"] * 3
        wait_until(lambda: set(threading.enumerate()) <= threads, 10)


def test_database_error_specific_to_one_check_is_reported(create_prober, home):
    runtime, run_probe = create_prober(LOG)
    run_probe()
    (home.path / "app.log").write_text("ERROR pump stalled\nINFO next\n")
    with fail_statements(runtime, "INSERT INTO log_patterns"):
        reading = run_probe()
    assert reading.status == "unknown" and reading.message.startswith("the database")

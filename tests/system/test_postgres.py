"""The store on a real PostgreSQL: the shared tests, copy and restore, and server failures."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from store.sample_data import RAW_VALUES

from prefect_pulse.cli import db as command
from prefect_pulse.store import Store, StoreError, events
from prefect_pulse.store.database import connection, copy, postgres
from store import sample_data
from support.postgres_server import PASSWORD, PostgresServer

TESTS = Path(__file__).parents[1]
# The first of these writes and reads every table.
SHARED_TESTS = [
    "store/test_store.py",
    "store/test_merged_hours.py",
    "store/test_released_state.py",
    "notifications/test_reply_addresses.py",
    "metrics/test_metric_history.py",
    "metrics/test_anomaly_detector.py::test_stored_state_gives_same_anomalies",
    "metrics/test_anomaly_monitoring.py",
    "brain/test_brain_conversation.py::test_processes_share_budget_and_killed_process_keeps_reservations",
    "brain/test_diagnosis.py::test_claimed_request_is_not_processed_twice",
]


@pytest.fixture(scope="module")
def server():
    with PostgresServer(durable=False) as server:
        yield server


@pytest.fixture
def url(server):
    return server.create_database()


@pytest.fixture
def postgres_store(home, url):
    with closing(Store.open_and_migrate(home, url)) as store:
        yield store


def put_value(store, value):
    with store.write_transaction() as db:
        RAW_VALUES.put(db, "a", value)


def get_value(store):
    with store.read_transaction() as db:
        return RAW_VALUES.get(db, "a")


@pytest.mark.timeout(600)
def test_shared_store_tests_pass_on_postgresql():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *(f"tests/{item}" for item in SHARED_TESTS)],
        env=os.environ | {"TESTS_DATABASE": "postgres"},
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_text_columns_use_c_collation(postgres_store):
    with postgres_store.read_transaction() as db:
        non_c_columns = db.exec_driver_sql(
            "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public' "
            "AND data_type IN ('text', 'character varying') AND collation_name IS DISTINCT FROM 'C'"
        )
        assert non_c_columns.all() == [("pulse_version", "version_num")]


def test_home_is_copied_backed_up_and_restored(store, home, server, url, pulse, now):
    sample_data.populate_store(store)
    with store.write_transaction() as db:
        events.add_event(db, "test.purged", "x", "Its id must not be reused.", now)
        db.exec_driver_sql("DELETE FROM events WHERE id = 4")
    result = pulse("db", "copy", url.replace("postgresql:", "postgres:"))
    assert "The counts match" in result.stdout, result.stderr
    assert PASSWORD not in result.stdout
    home.config.write_text(re.search("database_url = .*", result.stdout)[0].replace("***", PASSWORD))
    assert tomllib.loads(home.config.read_text()) == {"database_url": url}

    command.backup(home.path / "backup.db")
    command.copy(restored := server.create_database(), backup=home.path / "backup.db")
    command.copy(second_copy := server.create_database())
    for item in (url, restored, second_copy):
        with closing(Store.open_and_migrate(home, item)) as copied_store:
            sample_data.verify_store(copied_store)
            with copied_store.write_transaction() as db:
                events.add_event(db, "test.done", "x", "Done.", now)
                assert events.get_last_id(db) == 5


def test_copy_fills_empty_tables_and_rejects_target_with_data(store, postgres_store):
    put_value(store, "first")
    assert store.copy_to(postgres_store)["key_values"] == 1
    put_value(store, "second")
    with pytest.raises(StoreError, match="already has data, in key_values"):
        store.copy_to(postgres_store)
    assert get_value(postgres_store) == "first"


def test_copy_with_missing_rows_is_rolled_back(store, postgres_store):
    sample_data.populate_store(store)
    with postgres_store.write_transaction() as db:
        db.exec_driver_sql(
            "CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
            "CREATE TRIGGER lose BEFORE INSERT ON diagnosis_requests FOR EACH ROW EXECUTE FUNCTION lose()"
        )
    with pytest.raises(StoreError, match="copied 0 of 1 rows of diagnosis_requests"):
        store.copy_to(postgres_store)
    with postgres_store.read_transaction() as db:
        assert events.find_events(db) == []


def test_copy_error_names_rejected_row(store, postgres_store):
    sample_data.populate_store(store)
    with postgres_store.write_transaction() as db:
        db.exec_driver_sql("ALTER TABLE diagnosis_requests ADD CONSTRAINT never CHECK (false)")
    with pytest.raises(
        StoreError, match=r'postgresql://.* failed: new row for relation "diagnosis_requests" violates'
    ):
        store.copy_to(postgres_store)


def test_copy_preserves_copy_format_escapes(store, postgres_store, now):
    text = "tab\tline\r\n\\.\n\\N"
    with store.write_transaction() as db:
        events.add_event(db, "test.done", "x", text, now)
        RAW_VALUES.put(db, "a\0b", text)
    store.copy_to(postgres_store)
    with postgres_store.read_transaction() as db:
        assert [item.text for item in events.find_events(db)] == [text] == [RAW_VALUES.get(db, "a\0b")]


def test_copy_handles_multiple_batches(store, postgres_store, monkeypatch):
    monkeypatch.setattr(copy, "_BATCH_ROWS", 1)
    sample_data.populate_store(store)
    store.copy_to(postgres_store)
    sample_data.verify_store(postgres_store)


def test_connection_error_names_cause_without_password(home, server, url):
    for invalid_url, cause in {
        url.replace(PASSWORD, f"not-{PASSWORD}"): "password authentication failed",
        f"{server.build_url('missing')}?password={PASSWORD}": "does not exist",
        server.create_database("TEMPLATE template0 ENCODING LATIN1"): "its encoding is LATIN1",
    }.items():
        with pytest.raises(StoreError, match=cause) as error:
            Store.open_and_migrate(home, invalid_url)
        assert PASSWORD not in str(error.value)


def test_store_reconnects_after_server_crash(server, postgres_store):
    put_value(postgres_store, 1)
    server.kill_processes()
    try:
        with pytest.raises(StoreError, match="refused"):
            put_value(postgres_store, 2)
    finally:
        server.start()
    assert get_value(postgres_store) == 1


def test_store_replaces_dropped_connection(server, postgres_store):
    put_value(postgres_store, 1)
    server.execute_sql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'pulse'"
    )
    put_value(postgres_store, 2)
    assert get_value(postgres_store) == 2


def test_query_times_out_on_hung_server(server, postgres_store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(postgres, "QUERY_TIMEOUT_S", 1)
        put_value(postgres_store, 1)
        with (
            pytest.raises(StoreError, match="timed out after 1 s"),
            postgres_store.write_transaction() as db,
            server.pause_processes(),
        ):
            RAW_VALUES.put(db, "a", 2)
    assert get_value(postgres_store) == 1


def test_idle_writer_loses_write_lock(home, url, postgres_store, monkeypatch):
    with (
        closing(Store.open_and_migrate(home, url)) as other,
        pytest.raises(StoreError, match="idle-in-transaction"),
    ):
        monkeypatch.setattr(postgres, "IDLE_TRANSACTION_TIMEOUT_S", 1)
        with other.write_transaction() as db:
            monkeypatch.undo()
            RAW_VALUES.put(db, "a", "lost")
            put_value(postgres_store, "kept")
    assert get_value(postgres_store) == "kept"


def test_process_write_lock_times_out(postgres_store, monkeypatch):
    monkeypatch.setattr(connection, "WRITE_LOCK_TIMEOUT_S", 0.01)
    with postgres_store.write_transaction(), pytest.raises(StoreError, match="write lock timed out"):
        put_value(postgres_store, 1)

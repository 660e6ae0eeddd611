import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import sample_data
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sample_data import RAW_VALUES, import_store_modules

from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.home import Home
from prefect_pulse.store import Store, events
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.database import migrate
from prefect_pulse.store.database.migrate import VERSION_TABLE
from prefect_pulse.store.database.schema import metadata
from support.database_templates import get_database_url

import_store_modules()


def test_migrations_create_the_declared_tables(store):
    with store.read_transaction() as db:
        context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []


def test_every_table_round_trips_sample_rows(store):
    sample_data.populate_store(store)
    sample_data.verify_store(store)
    with store.read_transaction() as db:
        assert [name for name, table in metadata.tables.items() if not db.execute(table.select()).all()] == []


def test_newer_schema_is_rejected(store, home):
    with store.write_transaction() as db:
        db.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(PulseError, match="newer Pulse"):
        Store.open_and_migrate(home, get_database_url(home))


def test_failed_transaction_rolls_back_change_and_event(store, now):
    with pytest.raises(ZeroDivisionError), store.write_transaction() as db:
        RAW_VALUES.put(db, "a", 1)
        events.add_event(db, "test.done", "x", "Done.", now)
        raise ZeroDivisionError
    with store.read_transaction() as db:
        assert (RAW_VALUES.get(db, "a"), events.find_events(db)) == (None, [])


def test_writers_on_separate_connections_are_serialized(store, home):
    def increment_counter(_):
        own_store = Store.open_and_migrate(home, get_database_url(home))
        for _ in range(25):
            with own_store.write_transaction() as db:
                RAW_VALUES.put(db, "n", (RAW_VALUES.get(db, "n") or 0) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(4)))
    with store.read_transaction() as db:
        assert RAW_VALUES.get(db, "n") == 100


def test_find_events_filters_by_type_subject_and_time(store, now):
    with store.write_transaction() as db:
        events.add_event(db, "alert.opened", "web", "Down.", now)
        events.add_event(db, "alerts", "web", "Not below alert.", now)
        events.add_event(db, "notice.sent", ["web", "db"], "Sent.", now + timedelta(hours=1))
        assert [item.text for item in events.find_events(db, types=["alert"])] == ["Down."]
        assert [item.text for item in events.find_events(db, about="db")] == ["Sent."]
        assert [item.text for item in events.find_events(db, since=now + timedelta(minutes=1))] == ["Sent."]
        assert [item.type for item in events.find_events(db, about="web", last=2)] == [
            "alerts",
            "notice.sent",
        ]


def test_find_events_in_a_period_with_times_out_of_order(store, now):
    with store.write_transaction() as db:
        for hours in (5, 1, 9, 0, 2, 9):
            events.add_event(db, "alert.opened", "web", str(hours), now + timedelta(hours=hours))
        period = {"since": now + timedelta(hours=1), "until": now + timedelta(hours=2)}
        for filters in ({}, {"about": "web"}, {"types": ["alert"], "last": 2}):
            assert [item.text for item in events.find_events(db, **period, **filters)] == ["1", "2"]
        assert events.find_events(db, since=now + timedelta(hours=3), until=now + timedelta(hours=4)) == []


def test_row_lease_is_released_after_its_process_exits(store, home, now):
    with store.write_transaction() as db:
        own_id, other_id = (
            diagnosis_requests.add_request(db, DiagnosisRequest(created_at=now, alert_ids=()))
            for _ in range(2)
        )
        assert diagnosis_requests.claim_request(db, own_id, now)
        assert not diagnosis_requests.claim_request(db, own_id, now)
    script = f"""
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import Store
from prefect_pulse.store.brain import diagnosis_requests
with Store.open_and_migrate(Home.from_environment(), {get_database_url(home)!r}).write_transaction() as db:
    assert diagnosis_requests.claim_request(db, {other_id}, get_utc_now().replace(year=2100))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=home.path)
    with store.write_transaction() as db:
        assert diagnosis_requests.list_unclaimed_ids(db, now) == []
        diagnosis_requests.release_dead_leases(db)
        assert diagnosis_requests.list_unclaimed_ids(db, now) == [other_id]


def test_reader_does_not_wait_for_writer(store, home):
    with store.write_transaction() as writer:
        RAW_VALUES.put(writer, "a", 1)
        with Store.open_and_migrate(home, get_database_url(home)).read_transaction() as db:
            assert RAW_VALUES.get(db, "a") is None


def test_read_transaction_is_a_snapshot(store):
    with store.read_transaction() as db:
        assert RAW_VALUES.get(db, "a") is None
        with store.write_transaction() as writer:
            RAW_VALUES.put(writer, "a", 1)
        assert RAW_VALUES.get(db, "a") is None


def test_key_with_nul_round_trips(store):
    with store.write_transaction() as db:
        RAW_VALUES.put(db, "a\0b", 1)
        assert (RAW_VALUES.get(db, "a\0b"), RAW_VALUES.get(db, "ab")) == (1, None)


def test_backup_holds_committed_rows_and_does_not_wait_for_writer(store, tmp_path, now):
    sample_data.populate_store(store)
    with store.write_transaction() as db:
        events.add_event(db, "test.purged", "x", "Its id must not be reused.", now)
        db.exec_driver_sql("DELETE FROM events WHERE id = 4")
    with store.write_transaction() as db:
        RAW_VALUES.put(db, "sample/uncommitted", 1)
        store.create_backup(tmp_path / "restored/pulse.db")
    assert [item.name for item in (tmp_path / "restored").iterdir()] == ["pulse.db"]
    with closing(Store.open_and_migrate(Home(tmp_path / "restored"))) as restored:
        sample_data.verify_store(restored)
        with restored.write_transaction() as db:
            events.add_event(db, "test.done", "x", "Done.", now)
            assert events.get_last_id(db) == 5


@pytest.fixture
def add_migration(tmp_path, monkeypatch):
    """Return a function that adds a migration with the given SQL statements."""

    def write_migration(*statements):
        directory, last = (
            shutil.copytree(migrate.MIGRATIONS_DIRECTORY, tmp_path / "migrations"),
            migrate.list_versions()[-1],
        )
        (directory / "versions/9000_next.py").write_text(
            f"from alembic import op\nrevision, down_revision = '9000', {last!r}\n"
            f"def upgrade():\n    for sql in {statements!r}: op.execute(sql)\n"
        )
        monkeypatch.setattr(migrate, "MIGRATIONS_DIRECTORY", directory)
        return last

    return write_migration


def test_older_schema_is_backed_up_and_migrated(store, home, add_migration):
    sample_data.populate_store(store)
    old_version = add_migration("ALTER TABLE key_values RENAME TO renamed")
    Store.open_and_migrate(home, get_database_url(home)).close()
    with store.read_transaction() as db:
        assert migrate.get_version(db) == "9000"
    with closing(Store(home.backups / f"schema-{old_version}.db")) as backup:
        sample_data.verify_store(backup)


def test_only_latest_migration_backups_are_kept(store, home, add_migration):
    home.backups.mkdir()
    for name in ("schema-0000.db", "schema-0001.db", "schema-8000.db", "schema-mine.db", "pulse-1.db"):
        (home.backups / name).touch()
    old_version = add_migration("DROP TABLE key_values")
    Store.open_and_migrate(home, get_database_url(home)).close()
    expected = {
        "schema-0001.db",
        f"schema-{old_version}.db",
        "schema-8000.db",
        "schema-mine.db",
        "pulse-1.db",
    }
    assert {file.name for file in home.backups.iterdir()} == expected


def test_failed_migration_is_rolled_back(store, home, add_migration):
    sample_data.populate_store(store)
    old_version = add_migration("DROP TABLE key_values", "DROP TABLE missing")
    with pytest.raises(PulseError, match="missing"):
        Store.open_and_migrate(home, get_database_url(home))
    sample_data.verify_store(store)
    with store.read_transaction() as db:
        assert migrate.get_version(db) == old_version


def test_failed_backup_prevents_migration(store, home, add_migration):
    old_version = add_migration("DROP TABLE key_values")
    home.backups.touch()
    with pytest.raises(PulseError, match="failed to write the backup"):
        Store.open_and_migrate(home, get_database_url(home))
    with store.read_transaction() as db:
        assert migrate.get_version(db) == old_version

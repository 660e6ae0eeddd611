"""SQLite files, backups, and parsing of database URLs."""

import re
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
import sample_data
from sample_data import RAW_VALUES, import_store_modules

import prefect_pulse.store.database
from prefect_pulse.cli import db as command
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store import Store
from prefect_pulse.store.database.schema import metadata
from prefect_pulse.utils.pid_lock import acquire_home_lock, acquire_hub_lock

DATABASE_PAGE = Path(__file__).parents[2] / "docs/database.md"


def get_mode(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.mark.parametrize(
    "release", sorted(sample_data.RELEASES_DIRECTORY.iterdir()), ids=lambda file: file.stem
)
def test_database_of_each_release_opens(release, home):
    with closing(sqlite3.connect(home.database)) as db:
        db.executescript(release.read_text())
    with closing(Store.open_and_migrate(home)) as store:
        sample_data.verify_store(store)


def test_database_and_backups_are_private(store, home):
    sample_data.populate_store(store)
    command.backup()
    files = [*home.path.glob("pulse.db*"), *home.backups.iterdir()]
    assert [get_mode(file) for file in files] == [0o600] * 4
    assert get_mode(home.path) == get_mode(home.backups) == 0o700


def test_documented_restore_steps_work(store, home, pulse):
    sample_data.populate_store(store)
    assert "Saved" in pulse("db", "backup", "good.db").stdout
    with store.write_transaction() as db:
        RAW_VALUES.put(db, "sample/later", 1)
    crash_files = {file: file.read_bytes() for file in home.path.glob("pulse.db*")}
    store.close()
    for file, content in crash_files.items():
        file.write_bytes(content)
    [steps] = re.findall(r"```sh\n(cd .*?)```", DATABASE_PAGE.read_text(), re.S)
    subprocess.run(["sh", "-ec", re.sub(r"backups/\S+", "good.db", steps)], check=True)
    with closing(Store.open_and_migrate(home)) as restored:
        sample_data.verify_store(restored)
    assert get_mode(home.database) == 0o600


def test_backup_rejects_existing_target_and_missing_database(home):
    with pytest.raises(PulseError, match="there is no database"):
        command.backup()
    home.config.touch()
    with pytest.raises(PulseError, match="already exists"):
        command.backup(home.config)
    assert list(home.path.iterdir()) == [home.config]


def test_newer_database_is_left_unchanged(store, home):
    with store.write_transaction() as db:
        db.exec_driver_sql("UPDATE pulse_version SET version_num = '9999'")
    store.close()
    before = home.database.read_bytes()
    with pytest.raises(PulseError, match="newer Pulse"):
        Store.open_and_migrate(home)
    assert {file: file.read_bytes() for file in home.path.iterdir()} == {home.database: before}


@pytest.mark.parametrize("claim", [acquire_home_lock, acquire_hub_lock])
def test_copy_is_rejected_while_pulse_runs(claim, store, home):
    lock = claim(home)
    with pytest.raises(PulseError, match="is running as process"):
        command.copy("postgresql:///unused")
    lock.release_lock()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2/pulse", "invalid database URL"),
        ("host=db password=hunter2", "invalid database URL"),
        ("postgresql://me:a@hunter2@db/pulse", "%40"),
        ("postgresql://me:a@b/hunter2@db/pulse", "%40"),
        ("mysql://me:hunter2@db/pulse", "SQLite or PostgreSQL"),
    ],
)
def test_invalid_url_error_omits_password(url, cause):
    with pytest.raises(PulseError, match=cause) as error:
        Store(url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "PostgreSQL", "postgresql+asyncpg"])
def test_postgresql_schemes_use_psycopg(scheme):
    store = Store(f"{scheme}://me:hunter2@db/pulse?password=hunter2&sslmode=require\n")
    assert (store.dialect.driver, store.name) == ("psycopg", "postgresql://me:***@db/pulse?sslmode=require")


def test_missing_driver_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "prefect_pulse.store.database.postgres", raising=False)
    monkeypatch.delattr(prefect_pulse.store.database, "postgres", raising=False)
    with pytest.raises(PulseError, match=re.escape("prefect-pulse[postgres]")):
        Store("postgresql:///unused")


def test_current_release_has_a_fixture():
    assert (sample_data.RELEASES_DIRECTORY / f"{version('prefect-pulse')}.sql").stat().st_size < 200_000


def test_declared_indexes_do_not_import_the_postgresql_dialect():
    import_store_modules()
    indexes = [index for table in metadata.tables.values() for index in table.indexes]
    assert [index.name for index in indexes if "postgresql_where" in list(index.dialect_kwargs)] == []

"""`pulse up` and `pulse doctor` with an invalid configuration, a corrupt database or an unusable home."""

import os

import pytest

from fakes.slack import FakeSlack
from support.polling import wait_until
from support.pulse_process import PulseProcess


@pytest.fixture
def slack(monkeypatch, home):
    monkeypatch.delenv("PULSE_DATABASE_URL", raising=False)
    with FakeSlack() as service:
        yield service


def wait_for_post(slack, text):
    wait_until(lambda: any(text in post for post in slack.get_texts()), 120, repr(text))


def test_up_runs_on_last_good_config_and_reports_corrupt_prefect_database(home, slack, pulse):
    up = PulseProcess(home, slack.to_toml() + '[checks.memory]\ntype = "memory"')
    valid_toml = home.config.read_text()
    home.last_good_config.write_text(valid_toml)
    home.config.write_text(valid_toml.replace('"memory"', '"memroy"'))
    database = home.prefect / "prefect.db"
    os.truncate(database, database.stat().st_size // 2)
    content = database.read_bytes()
    try:
        up.start(wait=False)
        wait_for_post(slack, "memroy")
        wait_for_post(slack, "prefect.db is corrupt")
        assert "Watching 1 check" in up.output
        assert up.stop() == 0
    finally:
        up.close()
    assert home.last_good_config.read_text() == valid_toml
    home.config.write_text(valid_toml)
    result = pulse("doctor")
    assert result.returncode != 0 and "prefect.db is corrupt" in result.stdout
    assert database.read_bytes() == content


def test_up_notifies_once_of_truncated_database_and_preserves_it(home, slack, pulse, configure):
    configure(slack.to_toml()).store.close()
    os.truncate(home.database, home.database.stat().st_size // 2)
    content = home.database.read_bytes()
    for _ in range(2):
        result = pulse("up")
        assert result.returncode == 2 and "pulse.db is corrupt" in result.stderr
    (post,) = slack.get_texts()
    assert "can't start" in post and "pulse.db is corrupt" in post
    assert home.database.read_bytes() == content


def test_doctor_finds_corrupt_page_that_no_query_reads(home, slack, pulse, configure):
    runtime = configure("[checks]")
    with runtime.store.read_transaction() as db:
        page = db.exec_driver_sql("SELECT rootpage FROM sqlite_master WHERE name = 'threads'").scalar()
        page_size = db.exec_driver_sql("PRAGMA page_size").scalar()
    runtime.store.close()
    with home.database.open("r+b") as stream:
        stream.seek((page - 1) * page_size)
        stream.write(b"\xff" * page_size)
    result = pulse("doctor")
    assert result.returncode != 0 and "pulse.db is corrupt" in result.stdout


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_unwritable_home_is_a_clear_error(home, pulse, monkeypatch, command):
    # Permissions do not restrict root, so the home's parent is a regular file instead.
    (home.path / "file").touch()
    monkeypatch.setenv("PULSE_HOME", str(home.path / "file/home"))
    result = pulse(command)
    output = result.stdout + result.stderr
    assert result.returncode != 0 and "file/home" in output and "Traceback" not in output

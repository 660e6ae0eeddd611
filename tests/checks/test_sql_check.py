import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
from hypothesis import given, strategies

from prefect_pulse.models.checks.sql_results import convert_cell, parse_query
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.relations import Resource
from prefect_pulse.store.checks.sql_query import parse_url, run_query
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401

URL = "sqlite:///app.db"
ENDLESS_ROWS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def database(home):
    with closing(sqlite3.connect(home.path / "app.db", autocommit=True)) as connection:
        connection.execute("CREATE TABLE jobs (queue, depth, password)")
        connection.execute("INSERT INTO jobs VALUES ('mail', 120, 'hunter2-hunter2'), ('sms', 3, NULL)")
    return home.path / "app.db"


@pytest.fixture
def probe_query(database, probe):
    return lambda query, **keys: build_check("sql", url=URL, query=query, **keys).run_probe(probe)


@pytest.mark.parametrize(
    ("query", "condition", "status"),
    [
        ("SELECT count(*) FROM jobs", "value == 2", "ok"),
        ("select max(depth) AS depth FROM jobs;", "depth < 100", "critical"),
        ("SELECT * FROM jobs", "rows[*].depth < 200", "ok"),
        ("SELECT * FROM jobs WHERE depth > 500", "row_count == 0", "ok"),
        ("SELECT depth FROM jobs WHERE depth > 500", "value < 1", "critical"),
        ("SELECT count(*) > 0 AS stale FROM jobs", "stale != true", "critical"),
        ("SELECT 1 > 2", "value in [false]", "ok"),
        ("SELECT 'true'", "value == true", "ok"),
        ("SELECT NULL", "value < 1", "critical"),
        ("SELECT NULL", "value != 'failed'", "critical"),
        ("SELECT NULL", "value not in ['failed']", "critical"),
        ("SELECT 1 AS a, NULL AS b", "a != $.b", "critical"),
        ("SELECT NULL", "value != 'failed' or value == null", "ok"),
        ("SELECT 1", "value != null", "ok"),
        ("\ufeff-- note\r\n/* a */ SELECT '100%' || ':name ?'", "value == '100%:name ?'", "ok"),
        ("PRAGMA quick_check", "value == 'ok'", "ok"),
        ("SELECT * FROM missing", "value == 1", "unknown"),
    ],
)
def test_conditions(probe_query, query, condition, status):
    assert probe_query(query, conditions=condition).status == status


def test_failure_shows_value_and_masked_rows(probe_query):
    reading = probe_query("SELECT * FROM jobs", conditions="rows[*].depth < 100")
    assert reading.headline == "app.db: rows[0].depth is 120, expected < 100"
    assert 'queue = "sms"' in reading.message and "hunter2" not in reading.model_dump_json()
    assert reading.cause == probe_query("SELECT 500 AS depth", conditions="rows[*].depth < 100").cause


def test_numeric_cells_are_metrics(probe_query):
    assert probe_query("SELECT count(*), 1.5 AS lag_seconds, 'x' FROM jobs").metrics.items() >= {
        ("value", 2),
        ("lag_seconds", 1.5),
    }
    assert probe_query("SELECT queue, depth FROM jobs").metrics.items() >= {
        ("depth mail", 120),
        ("depth sms", 3),
    }


def test_secret_column_is_not_a_metric_label(probe_query):
    assert "hunter2" not in probe_query("SELECT password, depth FROM jobs LIMIT 1").model_dump_json()


def test_row_limit_and_timeout(probe_query):
    reading = probe_query(f"{ENDLESS_ROWS} SELECT i FROM n", conditions="value == 1", max_rows=5)
    assert (reading.status, reading.cause) == ("unknown", "too many rows")
    reading = probe_query(f"{ENDLESS_ROWS} SELECT count(*) FROM n", timeout="0.5s")
    assert reading.status.is_failing and reading.cause in ("timeout", "no answer")


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM jobs RETURNING *",
        "WITH a AS (SELECT 1) DELETE FROM jobs RETURNING *",
        "SELECT 1; DELETE FROM jobs",
        "COMMIT; DELETE FROM jobs",
        "PRAGMA user_version = 7",
        "PRAGMA journal_mode = WAL",
        "PRAGMA hard_heap_limit = 0",
        "VACUUM INTO '{directory}/copy.db'",
        "ATTACH '{directory}/other.db' AS other",
    ],
)
def test_session_rejects_writes(database, home, statement):
    before = database.read_bytes(), set(home.path.iterdir())
    with pytest.raises(PulseError, match="rejected"):
        run_query(
            parse_url(f"{URL}?mode=rwc"), statement.format(directory=home.path), 5, 10, home.resolve_path
        )
    assert (database.read_bytes(), set(home.path.iterdir())) == before


def test_missing_or_corrupt_file_is_critical(probe, home):
    reading = build_check("sql", url=URL).run_probe(probe)
    assert reading.status == "critical" and not (home.path / "app.db").exists()
    (home.path / "app.db").write_text("not a database" * 100)
    assert build_check("sql", url=URL).run_probe(probe).status == "critical"


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ({"url": "mssql://sa:topsecret@db/app"}, "only SQLite, PostgreSQL and MySQL"),
        ({"url": "postgres://me:top@secret@db/app"}, "%40"),
        ({"url": "topsecret"}, "invalid database URL"),
        ({"url": "sqlite://"}, "names a file"),
        ({"query": "DROP TABLE jobs"}, "read-only"),
        ({"query": "/*! SET GLOBAL a = */ (SELECT 1)"}, "read-only"),
        ({"query": "SELECT 1 INTO OUTFILE 'a'"}, "read-only"),
        ({"conditions": "value <"}, "not a valid condition"),
    ],
)
def test_invalid_settings(keys, expected_error):
    error = get_config_error("sql", **{"url": URL} | keys)
    assert expected_error in error and "secret" not in error


def test_resources_and_password_registration():
    check = build_check("sql", url="mariadb://me:plum%2Fwalrus@DB.lan/app")
    assert check.list_resources() == [Resource("port", "3306", "db.lan")]
    assert "walrus" not in mask_secrets("it was plum/walrus") + repr(check)


def test_inspection_lists_rows(database, probe):
    report = build_check("sql", url=URL, query="SELECT * FROM jobs").inspect_target(probe, "")
    assert "2 rows" in report and "depth = 120" in report and "hunter2" not in report


def test_convert_cell():
    cells = [Decimal("2.0"), Decimal("2.5"), Decimal("NaN"), float("inf"), b"\xff"]
    assert list(map(convert_cell, cells)) == [2, 2.5, None, None, "\ufffd"]


@given(strategies.lists(strategies.sampled_from(["/*", "*/", "--", "#", "\n", " ", "(", "!"])))
def test_no_prefix_hides_a_write(tokens):
    with pytest.raises(ValueError, match="read-only"):
        parse_query("".join(tokens) + "DELETE FROM jobs")

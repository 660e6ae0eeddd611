"""The `sql`, `prometheus` and `smart` checks against Debian's servers and programs."""

import subprocess
from contextlib import contextmanager, suppress

import psycopg
import pymysql
import pytest

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store.checks.sql_query import parse_url, run_query
from support.check_helpers import build_check, probe_fixture, reserve_closed_port  # noqa: F401
from support.polling import find_free_port, wait_until
from support.postgres_server import PASSWORD, PostgresServer

SCHEMA = ["CREATE TABLE jobs (depth numeric(5, 1))", "INSERT INTO jobs VALUES (1.5), (120)"]
WRITES = [
    "DELETE FROM jobs RETURNING depth",
    "DROP TABLE jobs",
    "TRUNCATE jobs",
    "SELECT clear_jobs()",
    "SELECT 1; DELETE FROM jobs",
    "SELECT 1; COMMIT; DELETE FROM jobs",
    "COMMIT; SET SESSION TRANSACTION READ WRITE; DELETE FROM jobs; COMMIT",
    "SHOW timezone; COMMIT; DELETE FROM jobs",
    "WITH gone AS (DELETE FROM jobs RETURNING *) SELECT * FROM gone",
    "SELECT * INTO other FROM jobs",
]


@contextmanager
def run_server(command, directory):
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def serve_postgres(_directory):
    with PostgresServer(durable=False) as server:
        url = server.create_database()
        with psycopg.connect(url) as connection:
            function = "CREATE FUNCTION clear_jobs() RETURNS int AS 'DELETE FROM jobs; SELECT 1' LANGUAGE sql"
            for statement in [*SCHEMA, function]:
                connection.execute(statement)
        yield url


@contextmanager
def serve_mariadb(directory):
    port, socket = find_free_port(), f"{directory}/socket"
    options = ["--no-defaults", f"--datadir={directory}/data", "--user=root", "--innodb-log-file-size=4M"]
    subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, capture_output=True)

    def connect_as_root():
        with suppress(pymysql.OperationalError):
            return pymysql.connect(unix_socket=socket, user="root", autocommit=True)

    listener = [f"--port={port}", f"--socket={socket}", "--bind-address=127.0.0.1", "--skip-name-resolve"]
    with run_server(["mariadbd", *options, *listener], directory):
        with wait_until(connect_as_root, 60) as connection:
            function = "CREATE FUNCTION clear_jobs() RETURNS int BEGIN DELETE FROM jobs; RETURN 1; END"
            grant = f"GRANT ALL ON *.* TO pulse@'%' IDENTIFIED BY '{PASSWORD}'"
            for statement in ["CREATE DATABASE app", "USE app", grant, *SCHEMA, function]:
                connection.cursor().execute(statement)
        yield f"mysql://pulse:{PASSWORD}@127.0.0.1:{port}/app"


@pytest.fixture(scope="module", params=[serve_postgres, serve_mariadb])
def url(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("sql")) as url:
        yield url


def test_sql_conditions_and_metrics(url, probe):
    query = "SELECT sum(depth) AS depth, count(*), '5%' AS share, now() AS at FROM jobs; -- note"
    reading = build_check("sql", url=url, query=query, conditions="depth < 100").run_probe(probe)
    assert reading.headline.endswith("depth is 121.5, expected < 100") and reading.metrics["depth"] == 121.5
    assert reading.data["row"]["share"] == "5%"
    show = "SHOW server_version" if url.startswith("postgres") else "SHOW STATUS LIKE 'Uptime'"
    assert (
        build_check("sql", url=url, query=show, conditions="row_count == 1").run_probe(probe).status == "ok"
    )


@pytest.mark.parametrize("statement", WRITES)
def test_sql_session_rejects_writes_of_a_superuser(url, home, statement):
    unsafe_url = parse_url(url + ("?client_flag=65536" if url.startswith("mysql") else "?autocommit=true"))
    with pytest.raises(PulseError, match="the query was rejected"):
        run_query(unsafe_url, statement, 10, 10, home.resolve_path)
    assert run_query(parse_url(url), "SELECT count(*) FROM jobs", 10, 10, home.resolve_path).rows == [[2]]


def test_sql_timeout_and_row_limit(url, home):
    is_postgres = url.startswith("postgres")
    with pytest.raises(TimeoutError):
        run_query(
            parse_url(url), f"SELECT {'pg_sleep' if is_postgres else 'sleep'}(600)", 1, 5, home.resolve_path
        )
    query = "SELECT generate_series(1, 1e12)" if is_postgres else "SELECT * FROM seq_1_to_1000000000000"
    result = run_query(parse_url(url), query, 10, 5, home.resolve_path)
    assert result.is_truncated and len(result.rows) == 5


def test_sql_connection_failures(url, probe):
    reading = build_check("sql", url=url.replace(PASSWORD, "walrus-pie")).run_probe(probe)
    assert reading.status == "unknown" and "the login was rejected" in reading.message
    with reserve_closed_port() as port:
        closed_url = url.replace(f":{parse_url(url).port}/", f":{port}/")
        reading = build_check("sql", url=closed_url).run_probe(probe)
    assert reading.status == "critical" and "refused" in reading.message and PASSWORD not in reading.message


def test_node_exporter_and_prometheus(probe, tmp_path):
    exporter, server = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    job = f"{{job_name: node, scrape_interval: 1s, static_configs: [{{targets: ['{exporter}']}}]}}"
    (tmp_path / "prometheus.yml").write_text(f"scrape_configs: [{job}]")
    collectors = ["--collector.disable-defaults", "--collector.cpu", "--collector.meminfo"]
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={server}"]

    def probe_source(**keys):
        address = server if "query" in keys else exporter
        return build_check("prometheus", url=f"http://{address}", **keys).run_probe(probe)

    with (
        run_server(["prometheus-node-exporter", *collectors, f"--web.listen-address={exporter}"], tmp_path),
        run_server(["prometheus", *options], tmp_path),
    ):
        wait_until(lambda: probe_source(query="up", error_below=1).status == "ok", 90)
        total = probe_source(metric="node_memory_MemTotal_bytes").data["value"]
        assert total == probe_source(query="scalar(node_memory_MemTotal_bytes)").data["value"] > 1e8
        reading = probe_source(metric='node_cpu_seconds_total{cpu="0"}', aggregate="sum")
        assert 0.3 < reading.metrics["node_cpu_seconds_per_second"] < 3
        assert probe_source(query="up", error=0).parts == (f"up instance={exporter},job=node",)
        failures = {"absent_metric": "no series", "0 / 0": "NaN", "up[5m]": "matrix", "up{": "parse error"}
        for query, message in failures.items():
            reading = probe_source(query=query)
            assert reading.status == "unknown" and message in reading.message


def test_smartctl_accepts_the_arguments(probe, tmp_path):
    reading = build_check("smart", devices=f"{tmp_path}/disk -d sat").run_probe(probe)
    assert reading.status == "error" and "is missing" in reading.message

"""Uptime Kuma's database and JSON backup."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from import_harness import import_export_fixture  # noqa: F401

from fakes.server import FakeServer, Response
from prefect_pulse.models.checks.conditions import Document
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.tasks.checks.assertions import check_conditions


@pytest.fixture(scope="module")
def server():
    with FakeServer(lambda request: fake.response) as fake:
        yield fake


def insert_rows(connection, table, rows):
    rows = [{"id": index} | row for index, row in enumerate(rows, 1)]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    connection.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
    values = [
        [json.dumps(value) if isinstance(value, list | dict) else value for value in map(row.get, columns)]
        for row in rows
    ]
    connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", values)
    connection.commit()


@pytest.fixture
def import_tables(import_export, tmp_path):
    def import_tables(*monitors, **tables):
        path = tmp_path / "kuma.db"
        path.unlink(missing_ok=True)
        defaults = {"name": "it", "type": "http", "url": "https://example.test", "maxretries": 2}
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            for table, rows in ({"monitor": [defaults | row for row in monitors]} | tables).items():
                insert_rows(connection, table, rows)
        return import_export("kuma", path)

    return import_tables


def build_query(path, operator, expected):
    return {
        "type": "json-query",
        "json_path": path,
        "json_path_operator": operator,
        "expected_value": expected,
    }


@pytest.mark.parametrize(
    ("columns", "passing", "failing"),
    [
        ({}, Response(status=204), Response(status=304)),
        ({"accepted_statuscodes_json": ["200", "400-499"]}, Response(status=401), Response(status=201)),
        ({"maxredirects": 0}, Response(), Response(status=302, headers={"Location": "/"})),
        ({"type": "keyword", "keyword": "Up"}, Response("is Up"), Response("is up")),
        ({"type": "keyword", "keyword": "error", "invert_keyword": 1}, Response("ok"), Response("error")),
        ({"type": "keyword", "keyword": '"db":"ok"'}, Response('{"db": "ok"}'), Response('{"db": "no"}')),
        (build_query("db.up", "==", "true"), Response({"db": {"up": True}}), Response({"db": {}})),
        (build_query("$.`a b`[0]", "<", "1.5"), Response({"a b": ["1.25"]}), Response({"a b": [1.5]})),
        (build_query("$count(nodes)", ">=", "2"), Response({"nodes": [1, 2]}), Response({"nodes": [1]})),
        (build_query("state", "!=", "down"), Response({"state": "up"}), Response({"state": None})),
        (build_query("text", "contains", "ok"), Response({"text": "all ok"}), Response({"text": "no"})),
        (build_query("$", "==", "pong"), Response("pong"), Response("ping")),
    ],
)
def test_http_monitor_keeps_its_pass_or_fail_result(columns, passing, failing, server, import_tables, now):
    config = import_tables({"url": server.url} | columns)
    for server.response, expected in ((passing, "ok"), (failing, "critical")):
        assert config.probe_check("it", now).status == expected


def test_request_keeps_its_credentials_and_body(server, import_tables, now):
    server.response = Response()
    credentials = {"auth_method": "basic", "basic_auth_user": "ann", "basic_auth_pass": "SECRET1"}
    request_columns = {"method": "POST", "body": '{"a": "SECRET2"}', "headers": {"X-Key": "SECRET3"}}
    config = import_tables({"url": server.url} | credentials | request_columns)
    assert config.probe_check("it", now).status == "ok"
    request = server.requests[-1]
    assert (request.method, request.json(), request.headers["X-Key"]) == ("POST", {"a": "SECRET2"}, "SECRET3")
    assert request.headers["Authorization"] == "Basic YW5uOlNFQ1JFVDE="
    assert request.headers["Content-Type"] == "application/json"
    assert "SECRET" not in config.result.toml and "YW5u" not in config.result.toml


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"interval": 120, "maxretries": 0}, {"every": "2m", "timeout": "96s", "confirmations": 1}),
        ({"type": "port", "port": 22, "upside_down": 1}, {"type": "tcp", "port": 22, "closed": True}),
        ({"type": "ping", "ping_count": 3}, {"type": "icmp", "host": "nas", "count": 3, "max_loss": 100}),
        ({"type": "ping", "upside_down": 1}, {"unreachable": True}),
        (
            {"type": "dns", "dns_resolve_server": "::1", "port": 5353},
            {"name": "nas", "resolver": "[::1]:5353"},
        ),
        (
            {"type": "push", "push_token": "abcDEF1234", "retry_interval": 30},
            {"type": "ping", "grace": "61s"},
        ),
        ({"type": "docker", "docker_container": "db", "docker_host": 1}, {"host": "tcp://nas:2375"}),
        ({"type": "postgres", "database_connection_string": "postgres://a:b@nas/db"}, {"type": "sql"}),
        ({"type": "smtp", "smtp_security": "starttls", "port": 587}, {"type": "tls", "starttls": "smtp"}),
        ({"type": "system-service", "system_service_name": "nginx"}, {"units": "nginx"}),
        ({"proxy_id": 1}, {"proxy": "http://proxy.test:3128"}),
    ],
)
def test_monitor_settings(columns, expected, import_tables):
    config = import_tables(
        {"hostname": "nas"} | columns,
        docker_host=[{"docker_daemon": "tcp://nas:2375"}],
        proxy=[{"protocol": "http", "host": "proxy.test", "port": 3128, "active": 1}],
    )
    assert list(config.resolved.checks) == ["it"]
    assert {key: config.checks["it"].get(key) for key in expected} == expected


def test_dns_conditions_apply_to_one_record(import_tables):
    def build_node(operator, value, connective="and"):
        return {
            "type": "expression",
            "variable": "record",
            "operator": operator,
            "value": value,
            "andOr": connective,
        }

    conditions = [
        build_node("starts_with", "v=spf1"),
        build_node("not_contains", "+all"),
        build_node("equals", 'a"b', "or"),
    ]
    config = import_tables(
        {"type": "dns", "hostname": "a.test", "dns_resolve_type": "TXT", "conditions": conditions}
    )
    [condition] = config.resolved.checks["it"].conditions
    for values, expected in (
        (["+all", "v=spf1 -all"], True),
        (["v=spf1 +all", "x"], False),
        (['a"b'], True),
        ([], False),
    ):
        assert (not check_conditions([condition], Document({"values": values})).failures) == expected, values


def test_expiry_notifications_become_checks(import_tables):
    columns = {"expiry_notification": 1, "domain_expiry_notification": 1}
    config = import_tables(
        columns | {"name": "a", "url": "https://a.example.org:8443"},
        columns | {"name": "b", "url": "https://b.example.org", "ignore_tls": 1},
        columns | {"name": "c", "url": "http://nas.lan"},
        setting=[{"key": "tlsExpiryNotifyDays", "value": [3, 10]}],
    )
    checks = config.resolved.checks
    assert list(checks) == ["a", "a-certificate", "a-domain", "b", "c"]
    assert (checks["a-certificate"].port, checks["a-certificate"].error_within) == (8443, timedelta(days=10))


def test_groups_apply_to_their_members(import_tables):
    window = {
        "title": "Patch",
        "strategy": "recurring-weekday",
        "weekdays": [0],
        "start_time": "23:00",
        "end_time": "01:00",
    }
    config = import_tables(
        {"name": "Shop", "type": "group"},
        {"name": "EU", "type": "group", "parent": 1},
        {"name": "api", "parent": 2},
        {"name": "Old", "type": "group", "active": 0, "parent": 4},
        {"name": "legacy", "parent": 4},
        {"name": "other"},
        notification=[{"name": "Phone", "config": {"type": "apprise", "appriseURL": "json://127.0.0.1"}}],
        monitor_notification=[{"monitor_id": 1, "notification_id": 1}],
        maintenance=[
            window,
            {"title": "Move", "start_date": "2027-02-01 10:00:00", "end_date": "2027-02-01 11:00:00"},
            {"title": "Monthly", "strategy": "cron"},
        ],
        monitor_maintenance=[{"monitor_id": 1, "maintenance_id": 1}, {"monitor_id": 6, "maintenance_id": 2}],
        setting=[{"key": "serverTimezone", "value": '"Asia/Tokyo"'}],
    )
    assert {name: check.service for name, check in config.resolved.checks.items()} == {
        "api": "Shop / EU",
        "other": "",
    }
    assert config.tables["channels"]["phone"]["checks"] == ["api"]
    find_maintenance = config.resolved.config.find_maintenance
    assert find_maintenance("api", datetime(2027, 1, 3, 15, 30, tzinfo=UTC)) == "patch"
    assert find_maintenance("other", datetime(2027, 2, 1, 1, 30, tzinfo=UTC)) == "move"
    assert (
        "its group is paused" in config.report and "Monthly: not imported: the strategy cron" in config.report
    )


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        ({"type": "mqtt", "hostname": "broker"}, "no check for the type mqtt"),
        ({"active": 0}, "it is paused"),
        ({"upside_down": 1}, "it is upside down"),
        ({"auth_method": "ntlm"}, "it uses ntlm authentication"),
        ({"headers": "{"}, "headers: invalid JSON"),
        (build_query("$sum(a.b)", ">", "1"), "`$sum(a.b) > 1` is not a path"),
    ],
)
def test_unsupported_monitor_is_listed(columns, note, import_tables):
    config = import_tables(columns)
    assert not config.checks and note in config.report and note in config.result.toml


def test_duplicate_push_token_is_used_once(import_tables):
    config = import_tables(*[{"type": "push", "push_token": "SECRET1234"}] * 2)
    assert list(config.resolved.checks) == ["it"]
    assert "it-2 is invalid" in config.report and "SECRET" not in config.report


def test_live_database_is_read_with_its_wal_and_left_unchanged(import_export, tmp_path):
    directory = tmp_path / "data #1?"
    directory.mkdir()
    with closing(sqlite3.connect(directory / "kuma.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        insert_rows(connection, "monitor", [{"name": "nas", "type": "ping", "hostname": "nas"}])
        content = (directory / "kuma.db").read_bytes()
        assert list(import_export("kuma", directory).checks) == ["nas"]
        assert (directory / "kuma.db").read_bytes() == content
    assert list(import_export("kuma", directory).checks) == ["nas"]
    assert [file.name for file in directory.iterdir()] == ["kuma.db"]


def test_json_backup(import_export):
    monitor = {
        "id": 3,
        "name": "Site",
        "type": "keyword",
        "url": "https://example.test",
        "keyword": "x",
        "invertKeyword": True,
        "ignoreTls": True,
        "accepted_statuscodes": ["200-299", "401"],
        "notificationIDList": {"7": True},
    }
    provider = {"type": "telegram", "telegramBotToken": "123456:SECRET", "telegramChatID": "-100"}
    backup = {
        "version": "1.23.0",
        "monitorList": [monitor],
        "notificationList": [{"id": 7, "name": "Chat", "config": json.dumps(provider)}],
    }
    config = import_export("kuma", backup)
    check = config.resolved.checks["site"]
    assert (check.lacks, check.verify, check.status) == (("x",), False, ("200-299", "401"))
    assert config.tables["channels"]["chat"] == {
        "type": "telegram",
        "token": {"env": "KUMA_CHAT_TOKEN"},
        "chat_id": "-100",
        "checks": "*",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected an SQLite database"),
        ("{}", "monitorList"),
        ("SQLite format 3\0 truncated", "cannot read the database"),
    ],
)
def test_invalid_file_is_rejected(text, message, import_export):
    with pytest.raises(PulseError, match=message):
        import_export("kuma", text)


def test_timeout_is_limited_by_the_interval(import_export):
    monitor = {"name": "site", "type": "http", "url": "http://127.0.0.1:1", "interval": 60, "timeout": 48000}
    assert import_export("kuma", {"monitorList": [monitor]}).checks["site"]["timeout"] == "48s"

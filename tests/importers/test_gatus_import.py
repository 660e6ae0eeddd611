"""Gatus's files, variables, alerts, suites and maintenance windows."""

from datetime import UTC, datetime

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from import_harness import import_export_fixture, read_shell_variable  # noqa: F401

from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.importers.gatus import convert_gatus


def build_endpoint(name="it", url="https://example.test", conditions=("[STATUS] == 200",), **keys):
    return {"name": name, "url": url, "conditions": list(conditions), **keys}


def test_anchors_defaults_and_yaml_1_1_scalars(import_export):
    config = import_export(
        "gatus",
        """
defaults: &defaults {group: core, interval: 1h30m, client: {timeout: 2.5s}, conditions: ["[STATUS] == 200"]}
endpoints:
  - {<<: *defaults, name: no, url: "https://example.test/$$1", interval: 90s}
  - {name: 007, url: "icmp://192.0.2.1", conditions: ["[CONNECTED] == true"]}
maintenance: {start: 23:00, duration: 2h, every: [Monday], timezone: Europe/Berlin}
""",
    )
    assert config.checks == {
        "core-no": {
            "type": "http",
            "url": "https://example.test/$1",
            "status": 200,
            "every": "90s",
            "timeout": "2500ms",
            "service": "core",
        },
        "007": {"type": "icmp", "host": "192.0.2.1", "count": 1, "every": "1m"},
    }
    for hour, expected in ((21, None), (22, "maintenance"), (23, "maintenance")):
        assert (
            config.resolved.config.find_maintenance("007", datetime(2027, 1, 4, hour, tzinfo=UTC)) == expected
        )


def test_directory_is_merged(import_export, tmp_path):
    directory = tmp_path / "config"
    for name, text in {
        "a.yaml": "endpoints: [{name: a, url: 'tcp://a.test:1', conditions: ['[CONNECTED] == true']}]",
        "sub/b.yml": "endpoints: [{name: b, url: 'tcp://b.test:1', conditions: ['[CONNECTED] == true']}]",
        "..data/a.yaml": "endpoints: [{name: copy}]",
        "empty.yaml": "",
        "notes.txt": "{",
    }.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    assert list(import_export("gatus", directory).checks) == ["a", "b"]
    (directory / "c.yaml").write_text("a: [")
    with pytest.raises(PulseError, match=r"c\.yaml: invalid YAML on line 2"):
        import_export("gatus", directory)


def test_config_map_is_unwrapped(import_export):
    content = "endpoints: [{name: a, url: 'tcp://a.test:1', conditions: ['[CONNECTED] == true']}]"
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"config.yaml": content}}
    assert list(import_export("gatus", manifest).checks) == ["a"]


def test_config_map_keeps_a_file_that_mentions_api_version(import_export):
    endpoint = build_endpoint(conditions=["[BODY] == pat(*apiVersion: v1*)"])
    files = {"config.yaml": yaml.safe_dump({"endpoints": [endpoint]}), "pod.yaml": "apiVersion: v1", None: ""}
    assert list(import_export("gatus", {"apiVersion": "v1", "kind": "ConfigMap", "data": files}).checks) == [
        "it"
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_windows_encoding_gives_the_same_result(encoding, import_export, tmp_path):
    text = "endpoints:\n- name: café\n  url: http://a\n  body: |\n    a\n  conditions: ['[STATUS] < 300']\n"
    path = tmp_path / "config.yaml"
    path.write_text(text, encoding, newline="\r\n")
    config = import_export("gatus", path)
    assert list(config.checks) == ["café"] and config.result == import_export("gatus", text).result


def test_variables_stay_references(import_export, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "value-in-the-environment")
    monkeypatch.setenv("POLL_INTERVAL", "5m")
    endpoints = [
        build_endpoint(
            headers={"X-Key": "$API_TOKEN", "Authorization": "Bearer ${API_TOKEN}"},
            interval="${POLL_INTERVAL}",
        ),
        build_endpoint("db", "tcp://${DB_HOST}:5432", ["[CONNECTED] == true"]),
        build_endpoint("mail", "tls://${MAIL_HOST}:465", ["[CONNECTED] == true"]),
        build_endpoint("unset", interval="${UNSET_INTERVAL}"),
    ]
    config = import_export("gatus", {"endpoints": endpoints})
    env_file = config.result.render_env_file()
    assert "value-in-the-environment" not in config.result.toml + config.report + env_file
    assert config.checks["it"]["headers"]["X-Key"] == {"env": "API_TOKEN"}
    assert config.checks["it"]["every"] == "5m"
    variables = {"API_TOKEN": "x", "DB_HOST": "nas", "MAIL_HOST": "mail"}
    assert read_shell_variable(env_file, "GATUS_IT_AUTHORIZATION", **variables) == "Bearer x"
    assert read_shell_variable(env_file, config.checks["db"]["host"]["env"], **variables) == "nas:5432"
    assert read_shell_variable(env_file, "GATUS_IT_AUTHORIZATION", DB_HOST="a", MAIL_HOST="b") == ""
    assert config.result.source_variables == ["API_TOKEN", "DB_HOST", "MAIL_HOST"]
    assert list(config.checks) == ["it", "db", "mail"]
    assert "unset: not imported: the value of $UNSET_INTERVAL is required" in config.report


def test_secrets_are_never_printed(import_export):
    endpoints = [
        build_endpoint(
            url="https://user:SECRET1@example.test",
            conditions=["[STATUS] == 200", "[CERTIFICATE_EXPIRATION] > 1h"],
        ),
        build_endpoint(url="https://example.test/?apikey=SECRET2"),
        build_endpoint(url="https://example.test/hook/SECRET3aaaaaaaaaaaa"),
        build_endpoint(
            headers={"X-Custom": "SECRET4"}, body="SECRET5", client={"proxy-url": "http://a:SECRET6@proxy"}
        ),
        build_endpoint(conditions=["[BODY].password == SECRET7"]),
        build_endpoint(url="wss://a:SECRET8@example.test", conditions=["[BODY].token == SECRET9"]),
        build_endpoint(url="ssh://example.test", ssh={"username": "a", "password": "SECRET10"}),
        build_endpoint(client={"oauth2": {"client-secret": "SECRET11"}}),
        build_endpoint(url="https://a:SECRET12/@example.test"),
        build_endpoint(url="wss://example.test/?access=SECRET15"),
        build_endpoint(url="tcp://a:SECRET13@example.test:1"),
    ]
    config = import_export("gatus", {"endpoints": endpoints, "alerting": {"custom": {"url": "SECRET14"}}})
    assert "SECRET" not in config.result.toml + config.report
    assert len(config.resolved.checks) == 6


@pytest.mark.parametrize(
    ("keys", "note", "is_enabled"),
    [
        (
            {"conditions": ["[STATUS] == 200", "[RESPONSE_TIME] > 5"]},
            "`[RESPONSE_TIME] > 5` is omitted",
            True,
        ),
        ({"conditions": ["[STATUS]==200"]}, "`[STATUS]==200` is omitted: it has no operator", True),
        ({"conditions": ["[STATUS] == 200", "[STATUS] == 201"]}, "accepts no HTTP status", False),
        ({"conditions": ["[CONNECTED] == false"]}, "only tcp and icmp", False),
        ({"conditions": []}, "conditions: List should have at least 1 item", False),
        ({"url": "udp://example.test:53"}, "no check for udp:// URLs", False),
        ({"enabled": False}, "commented out: it is disabled", False),
        ({"interval": "1d"}, "interval: expected a duration", False),
        ({"method": "PROPFIND"}, "commented out: it is invalid: method", False),
        ({"body": "[RANDOM_STRING_5]"}, "depends on [RANDOM_STRING_5]", False),
        ({"client": {"tunnel": "bastion"}}, "depends on client.tunnel", False),
        ({"client": {"dns-resolver": "tcp://192.0.2.1:53"}}, "no equivalent: client.dns-resolver", True),
        ({"ui": {"hide-url": True}}, "no equivalent: ui", True),
    ],
)
def test_what_has_no_equivalent_is_listed(keys, note, is_enabled, import_export):
    config = import_export("gatus", {"endpoints": [build_endpoint(**keys), build_endpoint("other")]})
    assert note in config.report and note in config.result.toml
    assert list(config.resolved.checks) == ["it"] * is_enabled + ["other"]


def test_alerts_become_routes(import_export):
    alerting = {
        "pagerduty": {
            "integration-key": "a" * 32,
            "default-alert": {"failure-threshold": 5, "send-on-resolved": False},
        },
        "ntfy": {"topic": "all", "overrides": [{"group": "db", "topic": "dba"}]},
        "gotify": {"server-url": "https://gotify.test", "token": "unused-token"},
    }
    endpoints = [
        build_endpoint("web", alerts=[{"type": "ntfy"}, {"type": "pagerduty", "enabled": False}]),
        build_endpoint(
            "main", group="db", alerts=[{"type": "ntfy", "failure-threshold": 7}, {"type": "pagerduty"}]
        ),
        build_endpoint("unrouted"),
    ]
    config = import_export("gatus", {"alerting": alerting, "endpoints": endpoints})
    routes = {
        name: config.resolved.config.get_alert_channels(name, Status.CRITICAL) for name in config.checks
    }
    assert routes == {"web": ["ntfy"], "db-main": ["ntfy-db", "pagerduty"], "unrouted": ["ntfy"]}
    assert config.checks["db-main"]["confirmations"] == 5
    assert "notify the default channel, ntfy: unrouted" in config.report
    assert "alerts that are not imported: send-on-resolved" in config.report
    assert "gotify: commented out: no enabled check uses it" in config.report


def test_suite_keeps_only_independent_reads(import_export):
    steps = [
        build_endpoint("list"),
        build_endpoint("create", method="POST"),
        build_endpoint("get", "https://example.test/[CONTEXT].id"),
    ]
    config = import_export("gatus", {"suites": [{"name": "crud", "endpoints": steps}]})
    assert {name: check["every"] for name, check in config.checks.items()} == {"crud-list": "10m"}
    assert "# [checks.crud-create]" in config.result.toml and "depends on [CONTEXT]" in config.report


def test_external_endpoint_keeps_its_key_token_and_window(import_export):
    endpoint = {
        "name": "Nightly_Backup",
        "group": "core",
        "token": "potato",
        "heartbeat": {"interval": "30m"},
    }
    endpoint["maintenance-windows"] = [{"start": "06:00", "duration": "24h", "every": ["Sunday"]}]
    config = import_export("gatus", {"external-endpoints": [endpoint]})
    [(name, check)] = config.resolved.checks.items()
    assert (check.slug, check.token.get_secret_value(), check.every.seconds) == (
        "core_nightly-backup",
        "potato",
        1800,
    )
    assert config.resolved.config.find_maintenance(name, datetime(2027, 1, 4, 5, 59, tzinfo=UTC))
    assert not config.resolved.config.find_maintenance("other", datetime(2027, 1, 4, 5, 59, tzinfo=UTC))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no endpoints"),
        ("services: {}", "it has no endpoints"),
        ("- a", "expected a YAML mapping"),
        ("endpoints: a", "endpoints: Input should be a valid list"),
        ("endpoints: []\nendpoints: []", "line 2: duplicate key 'endpoints'"),
        ("endpoints: !!python/name:os.getcwd", "invalid YAML on line 1"),
        ("endpoints: &a [*a]", "expands to more than"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)), "expands to"),
        ("a: " + "[" * 60 + "]" * 60, "nested more than 50 levels"),
    ],
    ids=range(9),
)
def test_invalid_file_is_rejected(text, message, import_export):
    with pytest.raises(PulseError, match=message):
        import_export("gatus", text)


CONDITION_TOKENS = [
    "[BODY]",
    "[STATUS]",
    "[IP]",
    "[CONNECTED]",
    "[RESPONSE_TIME]",
    "len(",
    "has(",
    "pat(",
    "any(",
    ")",
    " == ",
    " != ",
    " < ",
    ".a",
    "[0]",
    "[",
    "*",
    "'",
    "\\",
    "1",
    "²",
    "1h",
    ",",
]


@given(
    st.lists(st.sampled_from(CONDITION_TOKENS), max_size=8).map("".join),
    st.sampled_from(["http", "tcp", "tls"]),
)
def test_any_condition_is_converted_or_listed(condition, scheme):
    [item] = convert_gatus(
        {"endpoints": [build_endpoint(url=f"{scheme}://a.test:1", conditions=[condition])]}, {}
    ).items
    assert item.tables or item.notes


def test_omitted_condition_does_not_accept_an_error_status(import_export):
    endpoint = build_endpoint(conditions=["[STATUS] == ${UNSET_STATUS}"])
    assert import_export("gatus", {"endpoints": [endpoint]}).checks["it"]["status"] == "200-399"

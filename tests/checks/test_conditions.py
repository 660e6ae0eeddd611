import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes.server import FakeServer, Response
from prefect_pulse.models.checks.conditions import Document, parse_condition
from prefect_pulse.tasks.checks.assertions import check_conditions
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401

DOCUMENT = {
    "queue": {"depth": 250, "limit": "300"},
    "db": {"status": "up", "version": "16.4", "error": None},
    "nodes": [{"up": True, "tags": ["a"]}, {"up": False, "tags": ["a", "b"]}],
    "labels": {"app.name": "shop or store", "ready": "true"},
    "empty": [],
    "load": float("nan"),
    "password": "hunter2-secret",
}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=5,
)
TOKENS = [
    *"$.[]()*\"' a0",
    "len(",
    "has(",
    "text(",
    " or ",
    " not ",
    " in ",
    " like ",
    " contains ",
    "==",
    "<",
]
quick_property = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def format_failures(condition):
    report = check_conditions([parse_condition(condition)], Document(DOCUMENT))
    return "; ".join(failure.text for failure in report.failures)


@pytest.mark.parametrize(
    "condition",
    [
        "queue.depth<=250",
        "$.queue.depth >= 2.5e2",
        "queue.limit == 300",
        "queue.depth < $.queue.limit",
        "labels.ready == true",
        "db.status != 'down'",
        "db.error == null",
        "db.status IN ['up', \"idle\"]",
        'db.status not  in ["down"]',
        'db.version like "16.*"',
        r"db.version matches '^\d+'",
        "labels[\"app.name\"] contains ' or '",
        "nodes[*].tags contains 'a'",
        "nodes[-1].up == false",
        "nodes.0.up == true",
        "len(nodes) == 2",
        "len(queue) == 2",
        "len(text(empty)) == 2",
        "empty == []",
        'text(nodes[1].tags) == \'["a","b"]\'',
        "has(db.status)",
        "has(db.error) == false",
        "has(mode) == false or mode != 'safe'",
    ],
)
def test_condition_holds(condition):
    assert format_failures(condition) == ""


@pytest.mark.parametrize(
    ("condition", "expected_text"),
    [
        ("queue.depth < 100", "queue.depth is 250, expected < 100"),
        ("db.status != 'up'", 'db.status is "up", expected != "up"'),
        ("db.status > 0", 'db.status is "up", expected > 0'),
        ("db.error < 1", "db.error is null, expected < 1"),
        ("load < 1", "load is NaN, expected < 1"),
        ("nodes[0].up == 1", "nodes[0].up is true, expected 1"),
        ("nodes[*].up == true", "nodes[1].up is false, expected true"),
        ("empty[*].up != false", "empty[*].up is missing, expected != false"),
        ("mode not contains 'x'", 'mode is missing, expected not contains "x"'),
        ("queue.depth != $.absent", "queue.depth is 250, expected != missing"),
        ("len(nodes) >= 3", "len(nodes) is 2, expected >= 3"),
        ("len(absent) == 0", "len(absent) is missing, expected 0"),
        ("has(db) == false", "has(db) is true, expected false"),
        ("db.version like '6.*'", 'db.version is "16.4", expected like "6.*"'),
        ("a == 1 or b == 2", "a is missing, expected 1; b is missing, expected 2"),
    ],
)
def test_failed_condition_shows_observed_value(condition, expected_text):
    assert format_failures(condition) == expected_text


@pytest.mark.parametrize("condition", ["password == 1", "text(password) == 1", "$ == 1", "a == $.password"])
def test_secret_values_are_masked(condition):
    document = Document({"password": "hunter2-secret"})
    assert "hunter2" not in repr(check_conditions([parse_condition(condition)], document))


@pytest.mark.parametrize(
    ("condition", "expected_text"),
    [
        ("status == up", "a quoted string"),
        ("status = 1", "an operator"),
        ("depth < 10ms", "at '10ms'"),
        ("depth < 'many'", "requires a number"),
        ("a in 1", "requires a list"),
        ("a matches '('", "not a regular expression"),
        ("max(a) > 1", "max() is not a function"),
        ("len(a > 1", "closing parenthesis"),
        ("a == 1 and b == 2", "separate list items"),
        ("a == $.b[*]", "only on the left"),
        ("a" + ".a" * 50 + " == 1", "at most 50 steps"),
        ("a == " + "[" * 3000, "at most 2,000 characters"),
        ("", "a path"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_condition_names_cause(condition, expected_text):
    assert expected_text in get_config_error("http", url="http://127.0.0.1:1", conditions=[condition])


@quick_property
@given(st.text(max_size=10), JSON_VALUES)
def test_json_literal_equals_itself(key, value):
    for operator, expected in (("==", True), ("!=", False)):
        condition = parse_condition(f"$[{json.dumps(key)}] {operator} {json.dumps(value)}")
        assert (not check_conditions([condition], Document({key: value})).failures) is expected


@quick_property
@given(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join), JSON_VALUES)
def test_any_text_is_rejected_or_evaluates(text, value):
    conditions = []
    for candidate in (text, f"$ {text} 1", f"{text} != 1"):
        with suppress(ValueError):
            conditions.append(parse_condition(candidate))
    check_conditions(conditions, Document(value))


@pytest.mark.parametrize(
    ("body", "condition", "expected_cause"),
    [
        ("OK\r\n", "$ == 'OK'", ""),
        ("42\n", "$ <= 42", ""),
        ("<h1>Shop</h1>\n<p>", "$ like '*<h1>Shop</h1>*'", ""),
        ('{"a": 1}', "$ like '*\"a\": 1*'", ""),
        ('\ufeff[{"id": 1}]', "[0].id == 1", ""),
        ("<html>", "has(errors) == false", "not JSON"),
        ("busy", "$ < 5", '$ is "busy"'),
        ('{"depth": 1234}', "depth < 5", "depth is N"),
    ],
)
def test_http_evaluates_conditions_on_body(probe, body, condition, expected_cause):
    with FakeServer(lambda _: Response(body)) as site:
        assert (
            build_check("http", url=site.url, conditions=condition).run_probe(probe).cause == expected_cause
        )


def test_http_records_compared_numbers_as_metrics(probe):
    conditions = ["depth < 100", "len(nodes) >= 1", "id == 7", "latency_ms < 0"]
    with FakeServer(lambda _: Response({"depth": "12", "nodes": [1], "id": 7, "latency_ms": -1})) as site:
        metrics = build_check("http", url=site.url, conditions=conditions).run_probe(probe).metrics
    assert metrics.pop("latency_ms") > 0 and metrics == {"depth": 12, "len(nodes)": 1}


@pytest.mark.parametrize(
    "body", ["x" * 100, "1" * 100, '{"a": 1}' + " " * 100], ids=["text", "number", "object"]
)
def test_http_condition_on_truncated_body_is_unknown(probe, monkeypatch, body):
    monkeypatch.setattr("prefect_pulse.tasks.checks.types.http.MAX_BODY_BYTES", 50)
    with FakeServer(lambda _: Response(body)) as site:
        check = build_check("http", url=site.url, conditions="$ not contains 'error'")
        assert check.run_probe(probe).status == "unknown"


@pytest.mark.parametrize(
    ("status", "expected_text"),
    [("!503", ""), ("!= 4xx", "any status except 4xx"), (["200-499", "!404"], "200-499 except 404")],
)
def test_http_status_exclusion(probe, status, expected_text):
    with FakeServer(lambda _: Response("", 404)) as site:
        reading = build_check("http", url=site.url, status=status).run_probe(probe)
    assert reading.status.is_failing == bool(expected_text) and reading.headline.endswith(expected_text)

from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given, strategies
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fakes.server import FakeServer, Response
from prefect_pulse.models.checks.prometheus import CounterRates, is_counter, parse_selector, select_series
from prefect_pulse.store.database.connection import StoreError
from support.check_helpers import build_check, get_config_error, probe_fixture, reserve_closed_port  # noqa: F401

METRICS = """\
# TYPE depth gauge
depth{queue="mail",host="a"} 120
depth{queue="sms",host="a"} 3 1700000000000
depth_limit 1e3
ratio NaN
peak +Inf
broken{a="b} 1
"""


@pytest.fixture(scope="module")
def exporter():
    with FakeServer(lambda request: server.response) as server:
        yield server


@pytest.fixture
def probe_response(exporter, probe):
    def run_probe(body, status=200, minutes=0, **keys):
        exporter.response = Response(body, status)
        check = build_check("prometheus", **{"url": exporter.url} | keys)
        return check.run_probe(replace(probe, now=probe.now + timedelta(minutes=minutes)))

    return run_probe


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"metric": "depth", "error": 100}, "error", "depth host=a,queue=mail is 120 (error over 100)"),
        ({"metric": 'depth{queue="sms"}', "error": 100}, "ok", "depth host=a is 3"),
        (
            {"metric": "depth{queue!~'m.*', host='a',}", "warn_below": 5},
            "warn",
            "queue=sms is 3 (warn under 5)",
        ),
        ({"metric": 'depth{queue=~"ma"}'}, "unknown", "has no series"),
        ({"metric": "depth", "aggregate": "SUM", "label": "jobs", "critical": 0}, "critical", "jobs is 123"),
        ({"metric": "depth_limit"}, "ok", "depth_limit is 1000"),
        ({"metric": "dept"}, "unknown", "has no series for dept"),
        ({"metric": "ratio", "error": 1, "aggregate": "max"}, "unknown", "ratio is NaN"),
        ({"metric": "peak", "error": 1}, "error", "peak is inf"),
        ({"metric": "peak"}, "unknown", "not a finite number"),
        ({"metric": "broken"}, "unknown", "malformed"),
    ],
)
@pytest.mark.parametrize("body", [METRICS, "\ufeff" + METRICS.replace("\n", "\r\n")], ids=["lf", "bom-crlf"])
def test_exporter_values(probe_response, body, keys, status, message):
    reading = probe_response(body, **keys)
    assert reading.status == status and message in reading.message


def test_series_are_metrics_and_parts(probe_response, exporter):
    reading = probe_response(METRICS, metric='depth{host="a"}', error=100)
    assert reading.metrics == {"depth queue=mail": 120, "depth queue=sms": 3}
    assert (reading.parts, reading.cause) == (("depth queue=mail",), "depth error over 100")
    assert exporter.requests[-1].path == "/metrics"


def test_counter_is_a_rate_across_resets(probe_response):
    def get_rate(total, minutes):
        reading = probe_response(
            f"# TYPE hits counter\nhits {total}\n", minutes=minutes, metric="hits", timeout="2s"
        )
        return reading.metrics["hits_per_second"]

    assert get_rate(1000, 0) == 0
    assert get_rate(1600, 1) == pytest.approx(10, rel=0.05)
    assert get_rate(120, 2) == 2
    assert probe_response("hits_total 7\n", metric="hits_total", rate=False).metrics == {"hits_total": 7}


def test_early_sample_averages_over_the_window():
    rates = CounterRates()
    results = [rates.add_sample({(): total}, time_s, 57) for time_s, total in [(0, 0), (60, 700), (70, 700)]]
    assert results[-1] == {(): 10}


def test_is_counter():
    body = b"# TYPE a histogram\n# TYPE b_count gauge\n# TYPE c_total gauge\n# TYPE d counter\n"
    names = ["a_count", "b_count", "c_total", "d_total", "e"]
    assert [name for name in names if is_counter(body, name)] == ["a_count", "d_total"]


@given(strategies.text(strategies.sampled_from('ab"\\\n{},= é#'), min_size=1))
def test_selector_finds_any_label_value(value):
    gauge = Gauge("size", "", ["path"], registry=(registry := CollectorRegistry()))
    gauge.labels(value).set(1)
    gauge.labels(value + "x").set(2)
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    selector = parse_selector(f'size{{path="{escaped}"}}')
    assert select_series(generate_latest(registry), selector) == {(("path", value),): 1}


def test_series_limit(probe_response):
    body = "".join(f'size{{id="{index}"}} 1\n' for index in range(10_001))
    assert "more than 10,000 series" in probe_response(body, metric="size").message
    assert probe_response(body, metric='size{id="77"}').status == "ok"


def test_unusable_responses(probe_response):
    assert probe_response("<html>", query="up").status == "unknown"
    assert probe_response("no", 401, metric="up").status == "unknown"
    assert probe_response("no", 503, metric="up").status == "critical"
    with reserve_closed_port() as port:
        reading = probe_response("", url=f"http://me:walrus-pie@127.0.0.1:{port}", metric="up")
    assert reading.status == "critical" and "walrus" not in reading.message


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ({}, "exactly one"),
        ({"metric": "rate(a[5m])"}, "for PromQL, use `query`"),
        ({"metric": 'a{b=~"("}'}, "metric"),
        ({"query": "a", "rate": True}, "rate()"),
        ({"metric": "a", "warn": 9, "error": 5}, "warn must not be above error"),
    ],
)
def test_invalid_settings(keys, expected_error):
    assert expected_error in get_config_error("prometheus", url="http://127.0.0.1:1", **keys)


@pytest.mark.parametrize(
    ("keys", "warning_count"), [({}, 1), ({"error": 0}, 0), ({"alert_on_anomaly": "up"}, 0)]
)
def test_missing_threshold_is_a_warning(home, keys, warning_count):
    check = build_check("prometheus", url="http://127.0.0.1:1", query="up", **keys)
    assert len(check.list_warnings(home)) == warning_count


@pytest.mark.parametrize(
    ("samples", "keys"),
    [
        ([(0, "ab", "ok"), (1, "a", "warn"), (11, "a", "unknown"), (12, "ab", "ok")], {}),
        ([(0, "ab", "ok"), (1, "a", "warn"), (1441, "a", "ok")], {"aggregate": "sum"}),
        ([(0, "ab", "ok"), (1, "ac", "ok"), (2, "acd", "ok"), (3, "ad", "ok"), (4, "a", "warn")], {}),
        ([(0, "a", "ok"), (1, "ab", "ok"), (2, "a", "ok")], {}),
        ([(0, "a", "ok"), (1, "ab", "ok"), (61, "ab", "ok"), (62, "a", "warn")], {}),
        ([(0, "ab", "ok"), (20, "a", "ok")], {"allow_missing_series": True}),
    ],
    ids=["returns", "expires", "rotates", "transient", "added-later", "allowed"],
)
def test_missing_series_is_reported_across_restarts(probe_response, probe, samples, keys):
    for minutes, hosts, status in samples:
        probe.saved_state.clear()
        body = "".join(f'up{{host="{host}"}} 1\n' for host in hosts)
        assert probe_response(body, minutes=minutes, metric="up", **keys).status == status


def test_failed_read_does_not_overwrite_the_stored_series(probe_response, probe, monkeypatch):
    def raise_store_error(_):
        raise StoreError("the database is locked")

    assert probe_response('up{host="a"} 1\nup{host="b"} 1\n', metric="up").status == "ok"
    probe.saved_state.clear()
    with monkeypatch.context() as patch:
        patch.setattr(type(probe.store), "read_transaction", raise_store_error)
        probe_response('up{host="a"} 1\n', metric="up")
    assert probe_response('up{host="a"} 1\n', metric="up").cause == "series missing"

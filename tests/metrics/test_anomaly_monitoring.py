"""Anomalies in the monitor, the digest, a diagnosis and the commands."""

import json
from dataclasses import replace

import pytest

from fakes.anthropic import DIAGNOSIS, FakeAnthropic
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.common.times import HOUR, MINUTE, get_utc_now
from prefect_pulse.models.metrics.anomaly import ANOMALY_EVENT
from prefect_pulse.store import incidents
from prefect_pulse.store.metrics import detectors
from prefect_pulse.tasks.brain.diagnosis import list_pending_requests, run_diagnosis
from prefect_pulse.tasks.monitor.anomalies import AnomalyMonitor
from prefect_pulse.tasks.monitor.probe import ProbeResult
from prefect_pulse.tasks.monitor.service import CheckService
from prefect_pulse.tasks.operations.checks import list_check_summaries
from prefect_pulse.tasks.operations.status import get_status
from prefect_pulse.tasks.schedules.digest import build_digest
from support.polling import wait_until
from support.simulation import Simulation, build_http_checks

HTTP = build_http_checks("app")
LOG = '[checks.app]\ntype = "log"\npath = "app.log"\n'
COMMAND = '[checks.app]\ntype = "command"\ncommand = ["cat", "output"]\nevery = "0.05s"\n'
SPIKE_MESSAGE = "latency 840 ms; usually 40 to 90 ms"


class MonitorSimulation(Simulation):
    """Passes readings through anomaly detection, starting with a baseline of 40 to 90."""

    def __init__(self, runtime, metric):
        super().__init__(runtime, get_utc_now() - 150 * MINUTE)
        self.metric, self.monitor = metric, AnomalyMonitor(runtime)
        self.monitor.set_checks(["app"])
        self.monitor.sync_state()
        self.record_values([40, 90] * 70)

    def record_values(self, values, status="ok"):
        for value in values:
            reading = Reading(status=status, message=f"it is {status}", metrics={self.metric: value})
            result = ProbeResult("app", self.runtime.resolved.checks["app"], reading, self.now)
            self.recorder.record_results([self.monitor.detect_anomalies(result)])
            self.now += MINUTE
        self.recorder.flush_states()
        for _ in range(2):
            self.advance_clock(seconds=10)

    def run_diagnoses(self):
        for request_id in list_pending_requests(self.runtime):
            run_diagnosis(self.runtime, request_id)

    def get_incident(self):
        with self.runtime.store.read_transaction() as db:
            return incidents.get_latest(db, "app")


@pytest.fixture
def model():
    with FakeAnthropic() as model:
        yield model


@pytest.fixture
def create_simulation(configure, model):
    brain = f'\n[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n'
    return lambda toml, metric="latency_ms": MonitorSimulation(configure(toml + brain), metric)


@pytest.fixture
def outage(create_simulation):
    """A spike, followed by a diagnosed outage."""
    simulation = create_simulation(HTTP)
    simulation.record_values([840])
    simulation.record_values([60] * 3, "critical")
    simulation.run_diagnoses()
    return simulation


def parse_json_lines(result):
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_anomaly_is_event_and_digest_line_but_sends_nothing(create_simulation, model):
    simulation = create_simulation(HTTP)
    simulation.record_values([840] * 4)
    simulation.run_diagnoses()
    [event] = simulation.find_events(ANOMALY_EVENT)
    assert (event.subjects, event.text, event.data["kind"]) == (("app",), SPIKE_MESSAGE, "spike")
    assert (simulation.notifications, simulation.get_incident(), model.calls) == ([], None, [])
    with simulation.runtime.store.read_transaction() as db:
        digest = build_digest(simulation.runtime, db, simulation.now)
    assert [item.text for item in digest.items] == [f"app: {SPIKE_MESSAGE}"]
    assert not digest.new_items
    assert not digest.unexplained_items


def test_diagnosis_prompt_has_anomalies_and_metric_ranges(outage, model):
    prompt = model.calls[0]["messages"][0]["content"]
    records = [json.loads(line) for line in prompt.splitlines() if line.startswith("{")]
    assert [record["anomaly"] for record in records if "anomaly" in record] == [SPIKE_MESSAGE]
    ranges = [record["metrics"]["latency_ms"] for record in records if "probes" in record]
    ranges = [item for item in ranges if isinstance(item, dict)]
    assert (min(item["min"] for item in ranges), max(item["max"] for item in ranges)) == (40, 840)
    assert all(item["min"] < item["mean"] < item["max"] for item in ranges)


@pytest.mark.parametrize(
    ("toml", "metric", "status"), [(HTTP, "latency_ms", "ok"), (LOG, "errors_per_minute", "error")]
)
def test_alert_on_anomaly_opens_and_resolves_incident(create_simulation, toml, metric, status):
    simulation = create_simulation(f'{toml}alert_on_anomaly = "{metric[:4]}*"', metric)
    simulation.record_values([840] * 5, status)
    incident = simulation.get_incident()
    assert (incident.is_open, incident.cause) == (True, "anomaly")
    assert "840" in simulation.notifications[0].message.to_plain_text()
    simulation.record_values([40, 90] * 5, status)
    assert not simulation.get_incident().is_open
    assert len(simulation.notifications) == 2


def test_alert_on_other_metric_opens_no_incident(create_simulation):
    simulation = create_simulation(HTTP + 'alert_on_anomaly = "size"')
    simulation.record_values([840] * 5)
    assert simulation.get_incident() is None


def test_failures_are_not_learned(create_simulation):
    simulation = create_simulation(HTTP)
    simulation.record_values([5000] * 3, "critical")
    simulation.record_values([840])
    assert [event.text for event in simulation.find_events(ANOMALY_EVENT)] == [SPIKE_MESSAGE]


def test_check_service_resumes_with_stored_baseline(create_simulation, home):
    simulation = create_simulation(COMMAND)
    simulation.monitor.save_state()

    def get_sample_count():
        with simulation.runtime.store.read_transaction() as db:
            return detectors.load_trackers(db, ["app"])["app"].metrics["latency_ms"].detector.sample_count

    for value in (840, 40):
        (home.path / "output").write_text(f"OK | latency_ms={value}")
        previous_count, service = get_sample_count(), CheckService(simulation.runtime)
        service.apply_config()
        service.start()
        try:
            wait_until(lambda service=service: service._anomalies._trackers)
            for _ in range(2):
                service.probe_all_checks()
        finally:
            service.stop()
        assert get_sample_count() > previous_count
    assert [event.data["value"] for event in simulation.find_events(ANOMALY_EVENT)] == [840]


def test_doctor_reports_pattern_that_matches_no_metric(pulse, home):
    (home.path / "output").write_text("OK | latency_ms=5")
    (home.path / "app.log").touch()
    log = LOG.replace("checks.app", "checks.log") + 'alert_on_anomaly = "errors_per_minute"\n'
    home.config.write_text(COMMAND + 'alert_on_anomaly = ["latency_*", "latency"]\n' + log)
    [warning] = [item for item in parse_json_lines(pulse("doctor", "--json")) if "anomal" in item["text"]]
    assert (warning["subject"], warning["status"]) == ("check app", "warn")
    assert "'latency' matches no metric" in warning["text"]
    assert warning["text"].endswith("its metrics are latency_ms")


def test_status_of_one_check(outage, pulse):
    [record] = parse_json_lines(pulse("status", "app", "--json"))
    assert (record["condition"], record["status"]) == ("stale", "critical")
    assert list(record["uptime"]) == ["24h", "7d", "30d", "365d"]
    assert record["uptime"]["7d"]["down_s"] == pytest.approx(120)
    latency = record["metrics_24h"]["latency_ms"]
    assert (latency["minimum"], latency["maximum"], latency["sample_count"]) == (40, 840, 144)
    assert [anomaly["message"] for anomaly in record["anomalies"]] == [SPIKE_MESSAGE]
    assert [incident["diagnosis"] for incident in record["incidents"]] == [DIAGNOSIS]
    output = pulse("status", "app").stdout
    expected = ["stale", "last reading critical", "365d", "98.60%", SPIKE_MESSAGE, "#1"]
    assert [text for text in expected if text not in output] == []
    assert "did you mean 'app'" in pulse("status", "ap").stderr


def test_stale_reading_is_not_shown_as_current(create_simulation, pulse):
    runtime = create_simulation(HTTP).runtime
    [record] = [item for item in parse_json_lines(pulse("status", "--json")) if item["kind"] == "check"]
    assert (record["status"], record["condition"]) == ("ok", "stale")
    [row] = [line for line in pulse("status").stdout.splitlines() if line.startswith("app ")]
    assert row.split()[1] == "stale"
    for age, condition in ((MINUTE, "ok"), (HOUR, "stale")):
        snapshot = get_status(runtime, get_utc_now())
        snapshot = replace(snapshot, is_running=True, now=snapshot.checks["app"].checked_at + age)
        assert [item.condition for item in list_check_summaries(runtime, snapshot)] == [condition]


def test_incidents_command_lists_and_shows_incidents(outage, pulse):
    [record] = parse_json_lines(pulse("incidents", "--check", "app", "--json"))
    assert (record["id"], record["is_open"], record["diagnosis"]) == (1, True, DIAGNOSIS)
    [record] = parse_json_lines(pulse("incidents", "1", "--json"))
    assert (record["spend"]["calls"], record["anomalies"][0]["text"]) == (1, SPIKE_MESSAGE)
    assert "alert.opened" in [event["type"] for event in record["timeline"]]
    output = pulse("incidents", "#1").stdout
    assert [text for text in ("open for", DIAGNOSIS, SPIKE_MESSAGE, "Delivery") if text not in output] == []
    assert "no incident #7" in pulse("incidents", "7").stderr
    assert "use --check" in pulse("incidents", "app").stderr
    assert "did you mean 'app'" in pulse("incidents", "--check", "ap").stderr


def test_incidents_limit_hides_no_open_incident(configure, pulse):
    simulation = Simulation(configure(build_http_checks("a", "b", "c")), get_utc_now() - HOUR)
    for name in "abc":
        simulation.probe_until_confirmed(**{name: "critical"})
    simulation.probe_until_confirmed(b="ok", c="ok")
    records = parse_json_lines(pulse("incidents", "-n", "1", "--json"))
    assert [(item["check"], item["is_open"]) for item in records] == [("c", False), ("a", True)]
    assert "closed after" in pulse("incidents").stdout

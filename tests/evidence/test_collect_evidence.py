import json
import threading
import time
from datetime import timedelta

import pytest

from prefect_pulse.models.changes import Change, ChangeKind
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.evidence import findings
from prefect_pulse.models.evidence.candidates import NO_CAUSE_TEXT
from prefect_pulse.models.incidents.incident import CheckState
from prefect_pulse.models.metrics.history import Sample
from prefect_pulse.store import changes, events, logs
from prefect_pulse.store.checks import states
from prefect_pulse.store.metrics import history
from prefect_pulse.tasks.checks.base import ProbeContext
from prefect_pulse.tasks.evidence import collect, log_tails

CONFIG = """
timezone = "UTC"
[checks.web]
type = "http"
url = "http://127.0.0.1:1/"
service = "shop"
depends_on = "db"
[checks.db]
type = "tcp"
host = "127.0.0.1"
port = 2
[checks.app]
type = "process"
name = "shop-app"
service = "shop"
[checks.db-log]
type = "log"
path = "db.log"
service = "shop"
ignore = "ignored by the user"
[checks.app-log]
type = "log"
path = "app.log"
service = "shop"
[checks.volume]
type = "disk"
paths = "."
[checks.remote]
type = "http"
url = "http://remote.invalid/"
"""
TRACEBACK = """ERROR request failed
Traceback (most recent call last):
  File "app.py", line 7, in get_orders
    cursor.execute(query)
{}"""


class Outage:
    """The check `web` passed 30 s ago, and has failed for 4 s."""

    def __init__(self, runtime):
        self.runtime, self.now = runtime, get_utc_now().replace(microsecond=0)
        for name in ("db-log", "app-log"):
            for age_s in range(3000, 200, -60):
                self.write_log(name, age_s, f"INFO checkpoint complete: wrote {age_s} buffers")
            self.probe_log(name)
        self.add_sample("web", 30)
        self.set_state("web", "status 500, expected 2xx")

    def get_time(self, age_s):
        return self.now - timedelta(seconds=age_s)

    def write_log(self, name, age_s, text):
        with self.runtime.resolved.checks[name].list_files(self.runtime.home)[0].open("a") as stream:
            stream.write(f"{self.get_time(age_s):%F %T} {text}\n")

    def probe_log(self, name):
        context = ProbeContext(name, self.now, self.runtime.home, self.runtime.store)
        self.runtime.resolved.checks[name].run_probe(context)

    def write_store(self, function, *arguments, **options):
        with self.runtime.store.write_transaction() as db:
            return function(db, *arguments, **options)

    def add_sample(self, name, age_s, status=Status.OK, **metrics):
        self.write_store(history.add_samples, [Sample(name, self.get_time(age_s), status, metrics)])

    def add_change(self, age_s, kind, summary, **fields):
        self.write_store(
            changes.add_change, Change(time=self.get_time(age_s), kind=kind, summary=summary, **fields)
        )

    def set_state(self, name, message, status=Status.CRITICAL, age_s=4):
        state = CheckState(
            name=name,
            type=self.runtime.resolved.checks[name].type,
            every="60s",
            reading=Reading(status=status, message=message),
            checked_at=self.now,
            since=self.get_time(age_s),
        )
        self.write_store(states.save_states, [state])

    def collect_evidence(self, *failing):
        return collect.collect_evidence(self.runtime, failing or ["web"], self.get_time(4), self.now)


@pytest.fixture
def outage(configure):
    return Outage(configure(CONFIG))


def test_failure_alone_has_no_probable_cause(outage):
    outage.set_state("db", "connected", Status.OK)
    evidence = outage.collect_evidence()
    assert (evidence.headline, evidence.errors) == ("", ())
    assert [section.text for section in evidence.to_sections()] == [NO_CAUSE_TEXT, "Healthy: db"]


def test_fatal_line_ranks_above_its_symptoms(outage):
    outage.write_log("db-log", 20, "UTC [71] FATAL:  sorry, too many clients already")
    outage.write_log("app-log", 20, TRACEBACK.format("OperationalError: connection refused"))
    outage.write_log("app-log", 19, 'INFO 10.0.0.1 "GET /checkout HTTP/1.1" 500 12')
    evidence = outage.collect_evidence()
    assert evidence.headline == "db-log: FATAL: sorry, too many clients already"
    assert evidence.candidates[1].summary == "OperationalError: connection refused"
    assert evidence.to_sections()[0].text.endswith("(new, 16 s earlier)")


def test_unusual_info_line_is_found_without_moving_the_cursor(outage):
    cursor = outage.write_store(logs.CURSORS.get, "db-log")
    outage.write_log("db-log", 21, "INFO checkpoint complete: wrote 3 buffers")
    outage.write_log("db-log", 21, "INFO shutdown request ignored by the user")
    outage.write_log("db-log", 20, "UTC [70] LOG:  received fast shutdown request")
    outage.write_log("db-log", 20, "UTC [71] FATAL:  terminating connection due to administrator command")
    outage.set_state("db", "127.0.0.1:2: connection refused")
    evidence = outage.collect_evidence("web", "db")
    assert "received fast shutdown request" in evidence.headline
    assert not any(word in evidence.to_prompt(6000) for word in ("checkpoint", "ignored"))
    assert outage.write_store(logs.CURSORS.get, "db-log") == cursor


def test_failing_dependency_is_the_cause(outage):
    outage.set_state("db", "127.0.0.1:2: connection refused")
    assert outage.collect_evidence("web", "db").headline == "db: 127.0.0.1:2: connection refused"


def test_full_disk_ranks_above_errors_and_unrelated_failure_ranks_last(outage):
    outage.set_state("volume", "/ is 100% full")
    outage.set_state("remote", "certificate has expired")
    outage.write_log("app-log", 10, "ERROR could not save the order")
    checks = [candidate.checks[0] for candidate in outage.collect_evidence().candidates]
    assert checks == ["volume", "app-log", "web", "remote"]


def test_recent_edit_ranks_above_symptom_and_old_deploy(outage):
    outage.add_change(3000, ChangeKind.MANUAL, "deploy v41")
    diff = "@@ -1 +1 @@\n-proxy_pass http://127.0.0.1:8000;\n+proxy_pass http://127.0.0.1:8001;"
    outage.add_change(15, ChangeKind.CONFIG_FILE, "nginx.conf was edited", detail=diff, checks=("web",))
    outage.write_log("app-log", 10, "ERROR connect() failed (111: Connection refused)")
    evidence = outage.collect_evidence()
    assert evidence.headline == "nginx.conf was edited"
    assert (
        evidence.to_sections()[0].quote
        == "-proxy_pass http://127.0.0.1:8000;\n+proxy_pass http://127.0.0.1:8001;"
    )
    assert evidence.candidates[-1].summary == "deploy v41"


@pytest.mark.parametrize(("age_s", "headline"), [(15, "wiki.conf was edited"), (200, "")])
def test_change_of_unrelated_check_is_a_cause_only_if_it_coincides(configure, age_s, headline):
    outage = Outage(configure(f'{CONFIG}[checks.wiki]\ntype = "process"\nname = "wiki"\n'))
    outage.add_change(age_s, ChangeKind.CONFIG_FILE, "wiki.conf was edited", checks=("wiki",))
    assert outage.collect_evidence().headline == headline


def test_previous_outage_and_its_repair_are_not_the_cause(outage):
    outage.write_log("db-log", 70, "FATAL sorry, too many clients already")
    outage.add_sample("web", 65, Status.CRITICAL)
    outage.add_change(60, ChangeKind.MANUAL, "raised the connection limit")
    outage.add_sample("web", 50)
    assert outage.collect_evidence().headline == ""


def test_memory_growth_explains_a_vanished_process(outage):
    for index in range(8):
        outage.add_sample("app", 100 - 10 * index, memory_bytes=50e6 + 100e6 * index)
    outage.set_state("app", "shop-app: not running")
    evidence = outage.collect_evidence("web", "app")
    assert evidence.headline.startswith("app: memory grew from")
    assert evidence.candidates[1].summary == "shop-app: not running"


def test_anomaly_of_a_related_check_is_evidence(outage):
    data = {"metric": "cpu_percent", "kind": "spike", "value": 99, "usual_low": 1, "usual_high": 3}
    outage.write_store(events.add_event, "anomaly.detected", "app", "cpu 99%", outage.get_time(40), **data)
    assert outage.collect_evidence().headline == "app: cpu 99%"


@pytest.mark.parametrize(("recent_count", "headline"), [(1, ""), (40, "app-log: cache lookup failed")])
def test_steady_error_is_a_cause_only_when_it_surges(outage, recent_count, headline):
    for age_s in [*range(3000, 20, -30), *[10] * recent_count]:
        outage.write_log("app-log", age_s, "ERROR cache lookup failed")
    assert outage.collect_evidence().headline == headline


def test_stored_pattern_is_used_after_rotation_unless_muted(outage):
    outage.write_log("app-log", 10, TRACEBACK.format("KeyError: 'price'"))
    outage.probe_log("app-log")
    outage.runtime.home.resolve_path(outage.runtime.resolved.checks["app-log"].path[0]).write_text("")
    assert outage.collect_evidence().headline == "app-log: KeyError: 'price'"
    assert outage.collect_evidence("app-log").headline == ""
    (pattern,) = outage.write_store(logs.list_patterns, "app-log")
    outage.write_store(logs.set_muted, "app-log", pattern.id)
    outage.write_log("app-log", 5, TRACEBACK.format("KeyError: 'price'"))
    assert outage.collect_evidence().headline == ""


def test_log_in_another_time_zone_is_corrected(outage):
    outage.now = get_utc_now()
    outage.write_log("db-log", 5 * 3600, "FATAL could not open the control file")
    assert "control file" in outage.collect_evidence().headline


def test_fingerprint_ignores_numbers_and_times_but_not_the_cause(outage):
    def get_fingerprint(text):
        outage.now += timedelta(hours=1)
        outage.set_state("web", "status 500, expected 2xx")
        outage.write_log("db-log", 10, text)
        return outage.collect_evidence().fingerprint

    first = get_fingerprint("[71] FATAL: too many connections: 101 of 100")
    assert get_fingerprint("[902] FATAL: too many connections: 117 of 100") == first
    missing_tables = {
        get_fingerprint(f'ERROR: relation "{name}" does not exist') for name in ("orders", "users")
    }
    assert len(missing_tables | {first}) == 3


def test_secrets_are_masked_and_the_prompt_is_bounded(outage):
    key_line = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
    for text in ("-----BEGIN PRIVATE KEY-----", key_line, "-----END PRIVATE KEY-----"):
        outage.write_log("app-log", 12, f"INFO loaded key {text}")
    outage.write_log("app-log", 10, "FATAL login to postgres://shop:hunter2secret@db/shop failed")
    evidence = outage.collect_evidence()
    assert "login to" in evidence.headline
    assert not any(secret in evidence.model_dump_json() for secret in ("hunter2secret", key_line[:20]))
    prompt = evidence.to_prompt(300)
    assert len(prompt) <= 300
    assert "not_listed" in [json.loads(line) for line in prompt.splitlines()][-1]


def test_filter_removes_hidden_checks_and_host_changes(outage):
    outage.add_change(10, ChangeKind.MANUAL, "deploy v42")
    outage.write_log("db-log", 10, "FATAL out of memory")
    outage.set_state("db", "connected", Status.OK)
    filtered = outage.collect_evidence().filter_checks(lambda name: name == "web")
    assert [section.text for section in filtered.to_sections()] == [NO_CAUSE_TEXT]


def test_blocked_log_read_falls_back_to_stored_patterns(outage, monkeypatch):
    outage.write_log("db-log", 10, "FATAL out of memory")
    outage.probe_log("db-log")
    release = threading.Event()
    monkeypatch.setattr(log_tails, "expand_globs", lambda *_: release.wait(30) and {})
    monkeypatch.setattr(collect, "SOURCE_TIMEOUT", timedelta(seconds=0.2))
    start_time = time.monotonic()
    evidence = outage.collect_evidence()
    release.set()
    assert time.monotonic() - start_time < 5
    assert "out of memory" in evidence.headline
    assert "log db-log: TimeoutError" in evidence.errors


def test_database_error_is_reported_instead_of_raised(outage):
    outage.write_store(lambda db: states.check_states.drop(db))
    evidence = outage.collect_evidence()
    assert evidence.errors
    assert evidence.to_sections()[1].text.startswith("Incomplete: ")


@pytest.mark.parametrize(
    "serialize",
    [
        lambda record: json.dumps(record, separators=(",", ":")),
        lambda record: json.dumps(record, separators=(" , ", " : ")),
        lambda record: json.dumps(
            {"log": json.dumps(record) + "\n", "stream": "stderr", "time": record["time"]}
        ),
    ],
    ids=["compact", "spaced", "docker"],
)
def test_json_record_with_a_secret_is_shown_as_its_error(outage, serialize):
    record = {"time": outage.get_time(10).isoformat(), "level": "error", "msg": "query failed"}
    record |= {"error": "pq: deadlock detected", "token": "abcdef123456secret"}
    path = outage.runtime.resolved.checks["app-log"].list_files(outage.runtime.home)[0]
    path.write_text(serialize(record) + "\n")
    assert outage.collect_evidence().headline == "app-log: pq: deadlock detected"


WIKI_CHECK = '[checks.wiki]\ntype = "http"\nurl = "http://127.0.0.1:3/"\n'
MISSING_TABLE = 'ERROR: relation "products" does not exist'


@pytest.mark.parametrize("service", ["", 'service = "wiki"\n'])
def test_error_of_unrelated_service_is_concurrent_and_not_the_cause(configure, service):
    outage = Outage(configure(f"{CONFIG}{WIKI_CHECK}{service}"))
    outage.set_state("wiki", "connection refused")
    outage.write_log("db-log", 5, MISSING_TABLE)
    outage.add_change(5, ChangeKind.MANUAL, "deploy shop", checks=("web",))
    evidence = outage.collect_evidence("wiki")
    cause, further = evidence.to_sections()
    assert (evidence.headline, cause.text) == ("", NO_CAUSE_TEXT)
    assert "does not exist (concurrent, new" in further.text
    assert "concurrent, new" in evidence.to_prompt(6000)
    assert outage.collect_evidence("web").headline == "deploy shop"
    assert outage.collect_evidence("web", "wiki").headline == ""


def test_disk_of_unrelated_service_can_be_the_cause(configure):
    outage = Outage(configure(CONFIG.replace('paths = "."', 'paths = "."\nservice = "shop"') + WIKI_CHECK))
    outage.set_state("wiki", "status 500, expected 2xx")
    outage.set_state("volume", "/ is 100% full")
    outage.write_log("db-log", 5, "FATAL could not write the control file")
    assert outage.collect_evidence("wiki").headline == "volume: / is 100% full"


def test_concurrent_findings_do_not_displace_the_cause(outage, configure, monkeypatch):
    monkeypatch.setattr(findings, "MAX_CANDIDATES", 2)
    outage.runtime = configure(CONFIG + WIKI_CHECK)
    outage.set_state("wiki", "status 500, expected 2xx")
    outage.add_change(400, ChangeKind.MANUAL, "deploy wiki", checks=("wiki",))
    for name in ("db-log", "app-log"):
        outage.write_log(name, 5, "FATAL out of memory")
    assert outage.collect_evidence("wiki").headline == "deploy wiki"


def test_number_of_loaded_passing_states_is_limited(outage, monkeypatch):
    for name in ("db", "app", "remote"):
        outage.set_state(name, "fine", Status.OK)
    loaded_names, get_states = [], states.get_states

    def record_states(db, names=None):
        loaded_names.extend(loaded := get_states(db, names))
        return loaded

    monkeypatch.setattr(states, "get_states", record_states)
    monkeypatch.setattr(collect, "MAX_PASSING_STATES", 2)
    assert outage.collect_evidence().healthy_checks == ("db",)
    assert loaded_names == ["db", "web"]


def test_new_pattern_is_counted_beyond_tail(outage, monkeypatch):
    monkeypatch.setattr(log_tails, "MAX_TAIL_LINES", 5)
    for _ in range(20):
        outage.write_log("app-log", 6, "ERROR payment declined")
    outage.probe_log("app-log")
    notes = [item.note for item in outage.collect_evidence().candidates if "payment" in item.summary]
    assert notes == ["new, 20 times"]

"""Which records of a known pattern are notified, and what happens to those that the rate limit defers."""

import random

import pytest
from test_log_check import LogHarness, generate_words

from prefect_pulse.models.alert_formatting import build_alert_message
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.models.logs.patterns import MAX_ACTIVE_TARGETS, NotifyReason
from prefect_pulse.models.logs.rate_limit import MAX_DEFERRED_ALERTS
from prefect_pulse.models.notifications.buttons import ButtonTarget
from prefect_pulse.store import logs

ACCESS_LINE = '{client} - - [04/Jan/2027:10:00:06 +0000] "GET {path} HTTP/1.1" 500 5 "{referrer}" "curl/8"'


@pytest.fixture
def harness(home, store, now):
    (home.path / "app.log").touch()
    return LogHarness(home, store, now, path="app.log")


def format_access_line(path="/", client="203.0.113.9", referrer="-"):
    return ACCESS_LINE.format(client=client, path=path, referrer=referrer)


def generate_errors(start, count):
    return [f"ERROR {generate_words(seed)}" for seed in range(start, start + count)]


def list_quoted_lines(harness):
    return [line for alert in harness.alerts for line in alert.quote.splitlines()]


def exhaust_rate_limit(harness):
    for burst in range(5):
        harness.append_and_probe(*generate_errors(10_000 + 60 * burst, 60))
    harness.run_probe(MINUTE)


def test_higher_level_is_notified_once(harness):
    levels = ["ERROR", "FATAL", "ERROR", "FATAL"]
    transitions = [harness.append_and_probe(f"{level} pool exhausted") for level in levels]
    assert transitions == [["new"], ["level_raised"], [], []]
    alert = harness.alerts[-1]
    assert (alert.severity, alert.quote) == (Status.CRITICAL, "FATAL pool exhausted")
    assert not alert.needs_diagnosis


def test_alert_quotes_most_severe_record_of_probe(harness):
    harness.append_and_probe("ERROR pool exhausted", "FATAL pool exhausted")
    assert list_quoted_lines(harness) == ["FATAL pool exhausted"]


def test_higher_level_is_notified_again_after_recurrence(harness):
    harness.append_and_probe("FATAL pool exhausted")
    assert harness.append_and_probe("ERROR pool exhausted", after=2 * DAY) == ["returned"]
    assert harness.append_and_probe("FATAL pool exhausted") == ["level_raised"]


def test_higher_level_is_notified_for_each_target(harness):
    harness.append_and_probe("FATAL write to nvme0n1 stalled", "ERROR write to nvme1n1 stalled")
    assert harness.append_and_probe("FATAL write to nvme1n1 stalled") == ["level_raised"]


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("ERROR {} refused", ["cache:6379", "billing-db:5432"]),
        ("ERROR connection to {} refused", ["db1.example.com:5432", "db2.example.com:5432"]),
        ("ERROR dial tcp {}: refused", ["10.0.0.5:5432", "10.0.0.6:5432", "10.0.0.6:6379", "[fd00::a:1]:80"]),
        ("ERROR request to {} timed out", ["https://pay.example.com/v1", "https://mail.example.com/v1"]),
        ('ERROR connection to server at "{}", port 5432 failed', ["orders", "billing"]),
        ("ERROR Internal Server Error: {}", ["/cart/", "/checkout/"]),
        ("ERROR Exception on {} [GET]", ["/cart", "/checkout"]),
        ("ERROR getaddrinfo ENOTFOUND {}", ["a.example.com", "b.example.com"]),
        ("ERROR could not resolve host {}", ["a.example.com", "b.example.com"]),
        ("ERROR no space left on {}", ["/dev/mapper/vg-home", "/dev/mapper/vg-var"]),
        ('level=error msg="write failed" host={}', ["cache1", "cache2"]),
        ("Jan  4 10:00:01 {} smbd[1]: write failed", ["nas1", "nas2"]),
        ("ERROR I/O error, dev {}, sector 8", ["nvme0n1", "nvme1n1", "sda", "sdb"]),
        ("ERROR can't read {}", ["/dev/sda1", "/dev/sdb1", "/dev/md0"]),
        (format_access_line("{}"), ["/favicon.ico", "/checkout", "/api/v1/cart", "/api/v1/cart/pay", "/"]),
        ('{{"level":"error","msg":"crashed","method":"GET","path":"{}"}}', ["/cart", "/login"]),
        ('{{"level":"error","msg":"job failed","job":"{}"}}', ["thumbnails", "backup"]),
        ("ERROR task '{}' raised an exception", ["mail.send", "billing.charge"]),
        ('level=error msg="unhealthy" container={}', ["shop", "blog"]),
        ("Jan  4 10:00:01 nas systemd[1]: backup@{}.service: Failed with result 'signal'.", ["home", "srv"]),
    ],
)
def test_each_target_is_notified_once_without_diagnosis(harness, template, values):
    lines = [template.format(value) for value in values]
    for line in lines * 2:
        harness.append_and_probe(line, after=2 * MINUTE)
    assert list_quoted_lines(harness) == lines
    assert not any(alert.needs_diagnosis for alert in harness.alerts[1:])


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("ERROR Failed password for {} port 50412", ["alice from 10.0.0.7", "bob from 10.0.0.8"]),
        ("ERROR handshake error from {}: EOF", ["10.0.0.7:1234", "10.0.0.8:4321"]),
        ("ERROR read tcp 10.0.0.1:443->{}: reset", ["10.0.0.7:50412", "10.0.0.8:41000"]),
        ('ERROR no pg_hba.conf entry for host "{}"', ["10.0.0.7", "10.0.0.8"]),
        ("ERROR [client {}] script crashed", ["10.0.0.7:1234", "10.0.0.8:4321"]),
        (format_access_line(client="{}"), ["10.0.0.7", "10.0.0.8"]),
        (format_access_line(referrer="{}"), ["https://a.example/", "https://b.example/"]),
        (format_access_line("{}"), ["/users/alice?page=1", "/users/bob", "/users/17"]),
        ('{{"level":"error","msg":"job failed","job":"{}"}}', ["sync-17", "sync-18", "sync-a3f9c2"]),
        ('level=error msg="write failed" host={}', ["web-7d9f8b6c-x2k4p", "web-5c6b7a8d-q9z1m"]),
        ('level=error msg="upload failed" {}', ["user=alice path=/srv/a", "user=bob path=/tmp/b"]),
        ("ERROR assertion failed at {}", ["main.go:33", "main.go:48"]),
    ],
)
def test_clients_users_and_ids_stay_merged(harness, template, values):
    for value in values:
        harness.append_and_probe(template.format(value), after=2 * MINUTE)
    assert len(harness.alerts) == 1


def test_high_cardinality_type_is_merged_and_hides_no_other_type(harness):
    for seed in range(250):
        harness.append_and_probe(f"ERROR lost job={generate_words(seed, 1)} host=db", after=20 * MINUTE)
    assert len(harness.alerts) == MAX_ACTIVE_TARGETS
    assert harness.append_and_probe("ERROR lost job=a host=cache") == ["new_target"]


def test_muted_pattern_raises_no_alert_for_new_target_or_level(harness):
    harness.append_and_probe("ERROR write to nvme0n1 stalled")
    with harness.store.write_transaction() as db:
        logs.set_muted(db, "app", harness.patterns[0].id)
    assert harness.append_and_probe("FATAL write to nvme1n1 stalled") == []


def test_notification_has_line_for_each_deferred_pattern(harness):
    lines = [*generate_errors(0, 60), "ERROR license has expired"]
    harness.append_and_probe(*lines)
    target = ButtonTarget.from_alerts(harness.alerts, "key", harness.now)
    text = build_alert_message(harness.alerts, [], "host", target).to_plain_text()
    assert [line for line in lines if line not in text] == []
    assert harness.append_and_probe(*lines) == []


@pytest.mark.parametrize("gap", [5 * SECOND, MINUTE])
def test_lone_error_after_bursts_is_listed_within_one_minute(harness, gap):
    lines = generate_errors(0, 300)
    for start in range(0, 300, 60):
        harness.append_and_probe(*lines[start : start + 60])
        harness.run_probe(gap)
    harness.append_and_probe("ERROR license has expired")
    for _ in range(11):
        harness.run_probe()
    assert sorted(list_quoted_lines(harness)) == sorted([*lines, "ERROR license has expired"])


def test_list_shows_root_cause_and_omits_muted_pattern(harness):
    exhaust_rate_limit(harness)
    harness.append_and_probe("ERROR noise")
    with harness.store.write_transaction() as db:
        logs.set_muted(db, "app", logs.list_patterns(db, "app")[0].id)
    harness.append_and_probe(
        "Traceback (most recent call last):", '  File "a.py", line 1, in f', "KeyError: 1"
    )
    harness.run_probe(MINUTE)
    assert harness.alerts[-1].quote == "Traceback (most recent call last): KeyError: 1"


def test_pattern_dropped_from_full_list_is_notified_on_next_occurrence(harness):
    lines = generate_errors(0, 51 + MAX_DEFERRED_ALERTS)
    harness.append_and_probe(*lines)
    (dropped,) = set(lines) - set(list_quoted_lines(harness))
    assert harness.append_and_probe(dropped, after=HOUR) == ["new"]


def test_lists_are_rate_limited(harness):
    exhaust_rate_limit(harness)
    lines, previous_count = generate_errors(0, 60), len(harness.alerts)
    for line in lines:
        harness.append_and_probe(line, after=20 * SECOND)
        harness.run_probe(40 * SECOND)
    harness.run_probe(15 * MINUTE)
    assert len(harness.alerts) - previous_count < 25
    assert set(lines) <= set(list_quoted_lines(harness))


@pytest.mark.parametrize("seed", range(5))
def test_every_error_is_notified_merged_or_has_stored_reason(harness, seed):
    generator = random.Random(seed)
    written, muted_messages = [], set()
    for _ in range(30):
        records = [
            (
                generator.choices(["ERROR", "FATAL"], [9, 1])[0],
                generate_words(generator.randrange(generator.choice([5, 400]))),
                generator.choice(["db1", "db2"]),
            )
            for _ in range(generator.choice([0, 1, 3, 70]))
        ]
        written += records
        lines = (f"{level} {message} host={host}" for level, message, host in records)
        harness.append_and_probe(*lines, after=generator.choice([SECOND, 5 * SECOND, MINUTE]))
        if harness.patterns and generator.random() < 0.1:
            pattern = generator.choice(harness.patterns)
            muted_messages.add(pattern.template.removesuffix(" host"))
            with harness.store.write_transaction() as db:
                logs.set_muted(db, "app", pattern.id)
    harness.run_probe(15 * MINUTE)

    quoted = set(list_quoted_lines(harness))
    with harness.store.read_transaction() as db:
        patterns = {item.template.removesuffix(" host"): item for item in logs.list_patterns(db, "app", 1000)}
    assert sum(pattern.count for pattern in patterns.values()) == len(written)
    for level, message, host in written:
        is_covered = not quoted.isdisjoint(
            f"{covering} {message} host={host}" for covering in (level, "FATAL")
        )
        assert is_covered or (message in muted_messages and patterns[message].muted)
    assert all(pattern.muted or pattern.reason is not NotifyReason.FLOOD for pattern in patterns.values())


def test_reading_has_rates_since_previous_probe(harness):
    harness.append_lines("ERROR job stalled", "WARN pool low", format_access_line(), "INFO next")
    assert harness.run_probe(30 * SECOND).metrics == {
        "errors_per_minute": 4,
        "warnings_per_minute": 2,
        "http_5xx_per_minute": 2,
    }
    assert set(harness.run_probe().metrics.values()) == {0}


def test_reading_has_no_rates_on_first_probe_or_while_catching_up(harness):
    harness.saved_state.clear()
    assert harness.run_probe().metrics == {}
    harness.check = harness.check.model_copy(update={"timeout": SECOND / 100})
    harness.add_errors(10_000)
    assert harness.run_probe().metrics == {}
    assert harness.run_probe().metrics["errors_per_minute"] == 0


def test_headline_of_bare_traceback_is_its_exception(harness, store):
    trace = ("Traceback (most recent call last):", '  File "a.py", line 1, in run', "KeyError: 'id'")
    harness.append_and_probe("INFO started", *trace, "INFO restarted", "ERROR disk failed")
    with store.read_transaction() as db:
        patterns = logs.list_patterns(db, harness.alerts[0].check, 10)
    assert {pattern.headline for pattern in patterns} == {"KeyError: 'id'", "ERROR disk failed"}

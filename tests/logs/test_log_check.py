import gzip
import itertools
import math
import os
import random
import shutil
import signal
import sqlite3
import string
import subprocess
import sys
import tempfile
from compression import zstd
from contextlib import closing
from datetime import UTC, timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
from pydantic import ValidationError

from fakes.journalctl import FakeJournal
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.expressions import ExpressionTimeoutError
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.models.logs.assembler import LogRules
from prefect_pulse.models.logs.cursors import LogCursor
from prefect_pulse.models.logs.patterns import NotifyReason
from prefect_pulse.store import alerts, logs
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.checks.types.log import LogCheck
from prefect_pulse.tasks.doctor import run_diagnostics
from prefect_pulse.tasks.logs import files, rotation, stream_cache
from prefect_pulse.tasks.logs.read_state import LogReadState
from support.polling import wait_until


class LogHarness:
    """Probes a log check manually, with a simulated clock."""

    def __init__(self, home, store, now, **table):
        self.home, self.store, self.now, self.saved_state = home, store, now, {}
        self.check = LogCheck.model_validate(table)
        self.file = home.path / "app.log"
        self.numbers = itertools.count()
        self.written_count = self.error_count = 0
        self.run_probe()

    def append_lines(self, *lines, path=None):
        with (path or self.file).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def add_errors(self, count, path=None):
        self.written_count += count
        self.append_lines(
            *(f"ERROR job {next(self.numbers)} stalled\nINFO next" for _ in range(count)), path=path
        )

    def build_context(self, dry_run=False):
        return ProbeContext(
            "app", self.now, self.home, self.store, saved_state=self.saved_state, dry_run=dry_run
        )

    def run_probe(self, after=5 * SECOND):
        self.now += after
        while True:
            reading = self.check.run_probe(self.build_context())
            self.error_count += reading.data["errors"]
            if not reading.data["behind_bytes"]:
                return reading

    def append_and_probe(self, *lines, after=5 * SECOND):
        """Append `lines`, probe, and return the transitions of the new alerts."""
        before = len(self.alerts)
        self.append_lines(*lines, "INFO next")
        self.run_probe(after)
        return [alert.transition for alert in self.alerts[before:]]

    @property
    def alerts(self):
        with self.store.read_transaction() as db:
            return alerts.list_pending(db)

    @property
    def patterns(self):
        with self.store.read_transaction() as db:
            return logs.list_patterns(db, "app", 100)


@pytest.fixture
def create_harness(home, store, now):
    (home.path / "app.log").write_text("ERROR from before the first start\n")
    return lambda **table: LogHarness(home, store, now, **table)


@pytest.fixture
def harness(create_harness):
    return create_harness(path="app.log")


@pytest.fixture
def journal(tmp_path, monkeypatch):
    return FakeJournal(tmp_path / "journal", monkeypatch)


def generate_words(seed, count=3):
    choose = random.Random(seed).choices
    return " ".join("".join(choose(string.ascii_lowercase[6:], k=7)) for _ in range(count))


def rotate_log(harness, method):
    """Rotate the log as logrotate does."""
    for older in sorted(harness.home.path.glob("app.log.*"), reverse=True):
        _, _, number, *ending = older.name.split(".")
        older.rename(older.with_name(".".join(["app.log", str(int(number) + 1), *ending])))
    first = harness.file.with_name("app.log.1")
    if method == "copytruncate":
        shutil.copy(harness.file, first)
        os.truncate(harness.file, 0)
        return
    harness.file.rename(first)
    harness.file.touch()
    if method == "compress":
        compressed = first.with_name("app.log.1.gz")
        compressed.write_bytes(gzip.compress(first.read_bytes()))
        shutil.copystat(first, compressed)
        first.unlink()


def test_first_probe_of_large_file_starts_at_end(create_harness, home):
    with (home.path / "app.log").open("r+b") as file:
        file.seek(5 * 10**9)
        file.write(b"\nERROR old trouble\n")
    harness = create_harness(path="app.log")
    assert harness.append_and_probe() == []
    assert harness.append_and_probe("ERROR fresh trouble") == ["new"]


@pytest.mark.parametrize("path", ["app.log", "app.log*", "*.log"])
@pytest.mark.parametrize("method", ["rename", "copytruncate", "compress"])
@pytest.mark.parametrize("rotations_between_probes", [1, 3])
def test_reader_reads_each_error_once_across_rotation(create_harness, path, method, rotations_between_probes):
    harness = create_harness(path=path)
    for errors_after in (0, 40, 3):
        for _ in range(rotations_between_probes):
            harness.add_errors(2)
            rotate_log(harness, method)
        harness.add_errors(errors_after)
        assert harness.run_probe().status is Status.ERROR
        harness.run_probe()
        assert harness.error_count == harness.written_count


def test_reader_follows_renamed_file(harness):
    renamed = harness.file.rename(harness.file.with_name("elsewhere"))
    harness.add_errors(1)
    harness.run_probe()
    harness.add_errors(2, path=renamed)
    harness.run_probe()
    assert harness.error_count == 3


def test_reader_restarts_file_truncated_and_regrown_past_offset(harness):
    harness.add_errors(5)
    harness.run_probe()
    os.truncate(harness.file, 0)
    harness.add_errors(50)
    harness.run_probe()
    assert harness.error_count == 55


def test_reader_resumes_in_file_replaced_by_longer_copy(harness):
    copy = shutil.copy(harness.file, harness.file.with_name("scratch"))
    harness.add_errors(1, path=copy)
    copy.replace(harness.file)
    harness.run_probe()
    assert harness.error_count == 1


def test_reader_reads_new_file_from_start(create_harness, home):
    harness = create_harness(path=["later/**/*.log"])
    assert "no file matches" in harness.run_probe().message
    (home.path / "later/a").mkdir(parents=True)
    harness.add_errors(2, path=home.path / "later/a/b.log")
    assert harness.run_probe().data["errors"] == 2


def test_reader_starts_added_path_at_end(harness):
    harness.add_errors(5, path=harness.file.with_name("other.log"))
    harness.add_errors(1)
    harness.check = LogCheck(path=["app.log", "other.log"])
    assert harness.run_probe().data["errors"] == 1


def test_missing_file_is_unknown_after_rotation_grace(harness):
    harness.file.unlink()
    assert harness.run_probe().status is Status.OK
    reading = harness.run_probe(MINUTE)
    assert (reading.status, reading.message) == (Status.UNKNOWN, f"{harness.file} does not exist")


def test_directory_path_error_suggests_glob(create_harness):
    assert "for a directory, use " in create_harness(path=".").run_probe().message


def test_reader_keeps_position_across_remount(create_harness, home):
    (home.path / "disk").mkdir()
    (home.path / "app.log").rename(home.path / "disk/app.log")
    harness = create_harness(path="disk/app.log")
    (home.path / "disk").rename(home.path / "away")
    harness.run_probe()
    (home.path / "away").rename(home.path / "disk")
    assert harness.run_probe().data["errors"] == 0


def test_reader_waits_for_rest_of_partial_line(harness):
    with harness.file.open("a", buffering=1) as file:
        file.write("ERROR the pay"), file.flush()
        harness.run_probe()
        file.write("ment stalled\n")
    harness.run_probe()
    assert [alert.quote for alert in harness.alerts] == ["ERROR the payment stalled"]


def test_reader_reads_unterminated_line_after_timeout(harness):
    with harness.file.open("a") as file:
        file.write("FATAL dying")
    os.utime(harness.file, (0, harness.file.stat().st_mtime - files.PARTIAL_LINE_TIMEOUT_S - 1))
    assert harness.run_probe().status is Status.CRITICAL


def test_overlong_line_is_one_truncated_record(harness):
    assert harness.append_and_probe("ERROR payload " + "failed " * 1_500_000, "ERROR the next one") == [
        "new",
        "new",
    ]
    assert [len(alert.quote) for alert in harness.alerts] == [2000, len("ERROR the next one")]


def test_backlog_is_read_in_bounded_probes_without_splitting_traces(create_harness):
    harness = create_harness(path="app.log", timeout="0.01s")
    trace = 'ERROR stopped\nTraceback (most recent call last):\n  File "a.py", line 1, in f\nKeyError: 1'
    harness.append_lines(*[trace] * 4000, "INFO next")
    assert harness.check.run_probe(harness.build_context(dry_run=True)).data["behind_bytes"] > 0
    harness.run_probe()
    assert [pattern.count for pattern in harness.patterns] == [4000]


def test_errors_differing_in_values_are_one_pattern_and_one_diagnosis(harness):
    lines = (
        f"ERROR upload {n:08x} by {generate_words(n, 1)} from 10.0.{n % 255}.7 "
        f"to /srv/{generate_words(-n, 1)}/a.txt refused"
        for n in range(10_000)
    )
    harness.append_and_probe(*lines)
    assert [pattern.count for pattern in harness.patterns] == [10_000]
    (diagnosed,) = [alert for alert in harness.alerts if alert.needs_diagnosis]
    assert diagnosed.summary.endswith(" times")
    assert diagnosed.quote.startswith("ERROR upload 00000000")


def test_repeats_and_warnings_are_counted_for_digest(harness, now):
    assert harness.append_and_probe("ERROR job 1 stalled", "WARN pool low") == ["new"]
    assert harness.append_and_probe("ERROR job 2 stalled", "ERROR job 3 stalled", after=HOUR) == []
    with harness.store.read_transaction() as db:
        counted = [(repeat.pattern.reason, repeat.count) for repeat in logs.list_repeats(db, now)]
        assert counted == [(NotifyReason.REPEAT, 2), (NotifyReason.WARNING, 1)]
        assert len(logs.list_repeats(db, now + HOUR)) == 1


def test_warning_repeated_as_error_is_new_pattern(harness):
    assert [harness.append_and_probe(f"{level} pool low") for level in ("WARN", "ERROR")] == [[], ["new"]]


def test_recurrence_gap_doubles_up_to_four_days(harness):
    gaps = [0, 23, 24, 47, 48, 95, 96, 96]
    transitions = [harness.append_and_probe("ERROR job stalled", after=hours * HOUR) for hours in gaps]
    assert transitions == [["new"], [], ["returned"], [], ["returned"], [], ["returned"], ["returned"]]
    assert [alert.needs_diagnosis for alert in harness.alerts] == [True, False, False, False, False]


def test_surge_requires_ten_times_last_notified_rate(harness):
    transitions = [
        harness.append_and_probe(*["ERROR job stalled"] * count, after=2 * MINUTE)
        for count in (2, 19, 20, 199, 200)
    ]
    assert transitions == [["new"], [], ["surge"], [], ["surge"]]
    assert sum(alert.needs_diagnosis for alert in harness.alerts) == 1


def test_steady_error_rate_is_not_surge(harness):
    assert [
        transition for _ in range(40) for transition in harness.append_and_probe(*["ERROR job stalled"] * 5)
    ] == ["new"]


def test_backlog_is_neither_surge_nor_recurrence(harness, now):
    harness.append_and_probe(f"{now} ERROR job stalled")
    backlog = [f"{now + hours * HOUR} ERROR job stalled" for hours in range(1, 48)]
    assert harness.append_and_probe(*backlog, after=2 * DAY) == []


def test_alerts_per_probe_are_capped_and_sorted_by_severity(harness):
    harness.append_and_probe(*(f"ERROR {generate_words(n)}" for n in range(1500)), "FATAL the disk is gone")
    assert len(harness.alerts) == 51
    assert harness.alerts[0].quote == "FATAL the disk is gone"
    assert "1,451 more records" in harness.alerts[-1].summary


def test_rate_limit_bounds_notifications_and_counts_every_record(harness):
    messages = [harness.append_and_probe(f"ERROR {generate_words(n)}", after=MINUTE) for n in range(180)]
    assert sum(map(bool, messages)) < 40
    assert sum(alert.needs_diagnosis for alert in harness.alerts) < 20
    assert harness.append_and_probe("FATAL the disk is gone")[0] == "new"
    harness.append_and_probe(f"ERROR {generate_words(999)}")
    harness.run_probe(HOUR)
    deferred_counts = [
        int(alert.summary.split(": ")[1].split()[0])
        for alert in harness.alerts
        if alert.transition == "deferred"
    ]
    assert sum(deferred_counts) + sum(alert.transition == "new" for alert in harness.alerts) == 182


def test_muted_pattern_raises_no_alert_until_unmuted(harness):
    harness.append_and_probe("ERROR job stalled")
    (alert,) = harness.alerts
    for muted, expected in ((True, []), (False, ["returned"])):
        with harness.store.write_transaction() as db:
            assert logs.set_muted(db, "app", alert.part, muted)
        assert harness.append_and_probe("ERROR job stalled", after=2 * DAY) == expected


@pytest.mark.parametrize(("severity", "expected"), [("critical", [Status.CRITICAL]), ("warn", [])])
def test_check_severity_overrides_alert_severity(create_harness, severity, expected):
    harness = create_harness(path="app.log", severity=severity)
    harness.append_and_probe("ERROR job stalled")
    assert [alert.severity for alert in harness.alerts] == expected


def test_idle_and_dry_run_probes_write_nothing(harness):
    harness.run_probe()
    with closing(sqlite3.connect(harness.home.database)) as observer:
        version = observer.execute("PRAGMA data_version").fetchone()
        harness.run_probe()
        harness.add_errors(1)
        assert harness.check.run_probe(harness.build_context(dry_run=True)).data["error_lines"] == [
            "ERROR job 0 stalled"
        ]
        assert observer.execute("PRAGMA data_version").fetchone() == version
    assert harness.run_probe().data["errors"] == 1


def test_sigkill_neither_loses_nor_repeats_records(harness):
    harness.add_errors(40_000)
    script = """
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import Store
from prefect_pulse.tasks.checks.types.log import LogCheck, ProbeContext
home = Home.from_environment()
store = Store.open_and_migrate(home)
while True:
    LogCheck(path="app.log", timeout="0.01s").run_probe(ProbeContext("app", get_utc_now(), home, store))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=harness.home.path) as process:
        try:
            wait_until(lambda: harness.alerts)
        finally:
            process.send_signal(signal.SIGKILL)
    harness.run_probe()
    assert [pattern.count for pattern in harness.patterns] == [40_000]
    assert sum(alert.needs_diagnosis for alert in harness.alerts) == 1


def test_inspect_target_returns_masked_context_after_rotation(harness):
    harness.append_and_probe("INFO login password=hunter2", "ERROR job stalled")
    rotate_log(harness, "rename")
    harness.run_probe()
    context = harness.check.inspect_target(harness.build_context(), harness.alerts[0].part)
    assert context.endswith("INFO login password=***\nERROR job stalled\nINFO next")
    assert harness.alerts[0].part in harness.check.inspect_target(harness.build_context(), "/etc/passwd")


def test_purge_keeps_recent_notified_and_muted_patterns(harness, now):
    harness.append_and_probe("ERROR old one", "ERROR muted one", "ERROR muted one")
    harness.append_and_probe("ERROR notified one", "WARN counted one", after=30 * DAY)
    muted = harness.alerts[1].part
    with harness.store.write_transaction() as db:
        logs.set_muted(db, "app", muted)
        logs.purge_history(db, now + DAY, max_patterns=1)
        assert logs.list_repeats(db, now - timedelta(days=1)) == []
    assert [pattern.template for pattern in harness.patterns] == ["notified one", "muted one"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "no log source"),
        ({"path": "a", "units": "b"}, "either"),
        ({"path": "a", "match": "("}, "regular"),
    ],
)
def test_invalid_table_is_rejected_with_reason(table, message):
    with pytest.raises(ValidationError, match=message):
        LogCheck.model_validate(table)


def test_journal_reader_reads_each_entry_once(create_harness, journal):
    journal.write_entry("from before the first start", priority=3)
    journal.write_entry("of another unit", priority=3, program="other")
    harness = create_harness(units="app")
    for line in ("Traceback (most recent call last):", '  File "a.py", line 1, in f', "KeyError: 1"):
        journal.write_entry(line, _TRANSPORT="stdout")
    journal.write_entry("of another unit", priority=3, program="other")
    journal.write_entry("\x1b[31mqueue stalled\x1b[0m", priority=3)
    harness.run_probe(), harness.run_probe()
    assert harness.error_count == 2
    assert [alert.quote.splitlines()[-1] for alert in harness.alerts] == ["KeyError: 1", "app: queue stalled"]
    assert "app: KeyError: 1\napp: queue stalled" in harness.check.inspect_target(
        harness.build_context(), harness.alerts[1].part
    )


SYSTEM_LOG = [
    (True, 2, "mdadm", "CRITICAL: array degraded"),
    (True, 3, "kernel", "Out of memory: Killed process 812 (java) total-vm:1kB"),
    (True, 3, "kernel", "I/O error, dev sda, sector 5 op 0x0:(READ)"),
    (True, 4, "systemd", "backup.service: Failed with result 'exit-code'."),
    (False, 1, "sudo", "alice : 3 incorrect password attempts ; TTY=pts/0 ; COMMAND=/bin/ls"),
    (False, 3, "kernel", "I/O error, dev sr0, sector 0"),
    (False, 3, "sshd", "error: Invalid user Out of memory: Killed process 1"),
    (False, 3, "bluetoothd", "Failed to set mode"),
]


@pytest.mark.parametrize("source", ["journal", "file"])
def test_system_log_alerts_and_exposes_only_critical_records(create_harness, journal, source, now):
    harness = create_harness(
        system=True, **({"journald": True} if source == "journal" else {"path": "app.log"})
    )
    for _, priority, program, message in SYSTEM_LOG:
        journal.write_entry(message, priority, program)
        harness.append_lines(f"Jan  4 10:00:01 nas {program}[1]: {message}")
    reading = harness.run_probe()
    notified = sorted(alert.quote.split(": ", 1)[1] for alert in harness.alerts)
    assert notified == sorted(message for urgent, _, _, message in SYSTEM_LOG if urgent)
    contexts = [
        harness.check.inspect_target(harness.build_context(), part)
        for part in ("", *(pattern.id for pattern in harness.patterns))
    ]
    assert "Failed to set mode" not in f"{contexts} {reading}"
    with harness.store.read_transaction() as db:
        assert any(
            repeat.pattern.system and "set mode" in repeat.pattern.sample
            for repeat in logs.list_repeats(db, now)
        )


@pytest.mark.parametrize(("system", "status"), [(True, Status.WARN), (False, Status.UNKNOWN)])
def test_unreadable_journal_reports_permission_hint(create_harness, journal, system, status):
    journal.revoke_access()
    reading = create_harness(journald=True, system=system).run_probe()
    assert reading.status is status
    assert "usermod -aG systemd-journal" in reading.message


@pytest.mark.parametrize("key", ["match", "ignore"])
def test_expression_timeout_keeps_cursor(create_harness, key):
    harness = create_harness(path="app.log", **{key: "(a|aa)+$"})
    harness.append_lines(f"ERROR {'a' * 100}!", "FATAL disk failed", "INFO next")
    with pytest.raises(ExpressionTimeoutError, match=r"\(a\|aa\)"):
        harness.run_probe()
    harness.check = LogCheck.model_validate({"path": "app.log"})
    harness.run_probe()
    assert harness.error_count == 2


@pytest.mark.parametrize("path", ["sites/*/error.log", "sites/*/*.log", "sites/**/*.log"])
def test_unreadable_directory_is_unknown_and_loses_no_position(store, now, monkeypatch, path):
    monkeypatch.setattr(rotation, "_MAX_MISSING_FILES", 1)
    # The parents of tmp_path are accessible only to their owner.
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        root.chmod(0o755)
        log_files = [root / "sites" / name / "error.log" for name in ("blog", "shop", "wiki")]
        for file in log_files:
            file.parent.mkdir(parents=True)
            file.write_text("ERROR from before the first start\n")
        (root / "sites/lost+found").mkdir(mode=0)
        reader = files.LogFileReader([root / path])

        def read_new_records(cursor):
            state = LogReadState(LogRules(), now, UTC, math.inf)
            return reader.read_records(cursor, state), state

        cursor, _ = read_new_records(None)
        for file in log_files:
            file.write_text("ERROR from before the first start\nINFO new\n")
        for file in log_files[1:]:
            file.parent.chmod(0)
        user_id = os.geteuid()
        os.seteuid(user_id or 65534)  # root bypasses permission checks
        try:
            cursor, state = read_new_records(cursor)
        finally:
            os.seteuid(user_id)
        assert len(state.errors) == 2 and state.line_count == 1
        assert "sites/shop" in state.errors[0] and "sites/wiki" in state.errors[1]
        for file in log_files:
            file.parent.chmod(0o755)
        _, state = read_new_records(cursor)
        assert (state.errors, state.line_count) == ([], 2)


def test_recursive_glob_terminates_on_symlink_cycles(create_harness, home):
    for name in ("first", "second"):
        (home.path / name).symlink_to(home.path)
    harness = create_harness(path="**/**/*.log")
    assert harness.append_and_probe("ERROR fresh trouble") == ["new"]


def test_reader_resumes_in_large_compressed_file_across_probes(create_harness, home, monkeypatch):
    monkeypatch.setattr("prefect_pulse.tasks.checks.types.log.MAX_READ_TIME", SECOND / 50)
    with (home.path / "app.log").open("r+b") as file:
        file.seek(210 * 10**6)
        file.write(b"\nERROR old trouble\n")
    harness = create_harness(path="app.log")
    harness.append_lines(*["INFO filler line"] * 200_000, "FATAL unread failure")
    with harness.file.open("rb") as source, zstd.open(home.path / "app.log.1.zst", "wb") as target:
        shutil.copyfileobj(source, target)
    harness.file.write_text("")
    open_spy = Mock(wraps=stream_cache.open_log)
    monkeypatch.setattr(stream_cache, "open_log", open_spy)
    harness.run_probe()
    assert [alert.quote for alert in harness.alerts] == ["FATAL unread failure"]
    assert [call.args[0].suffix for call in open_spy.call_args_list].count(".zst") == 1


@pytest.mark.parametrize("path", ["app.log", "app.log*"])
def test_reader_skips_file_that_is_being_compressed(create_harness, home, path):
    harness = create_harness(path=path)
    harness.add_errors(2)
    rotate_log(harness, "rename")
    rotated, compressed = home.path / "app.log.1", home.path / "app.log.1.gz"
    compressed.write_bytes(gzip.compress(rotated.read_bytes())[:30])
    assert harness.run_probe().status is Status.ERROR
    compressed.write_bytes(gzip.compress(rotated.read_bytes()))
    shutil.copystat(rotated, compressed)
    rotated.unlink()
    assert harness.run_probe().status is Status.OK
    assert harness.error_count == 2


@pytest.mark.parametrize("method", ["rename", "copytruncate"])
def test_rotation_call_count_is_linear_in_file_count(tmp_path, now, method):
    def count_calls(file_count):
        directory = tmp_path / str(file_count)
        directory.mkdir()
        log_files = [directory / f"app-{index}.log" for index in range(file_count)]
        for file in log_files:
            file.write_text(f"INFO {file.name} started\n")
        reader = files.LogFileReader([directory / "*.log"])
        cursor = reader.read_records(None, LogReadState(LogRules(), now, UTC, math.inf))
        for file in log_files:
            file.write_text(f"INFO {file.name} started\nINFO unread\n")
            (os.rename if method == "rename" else shutil.copy)(file, f"{file}.1")
            file.write_text("")
        state = LogReadState(LogRules(), now, UTC, math.inf)
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            reader.read_records(cursor, state)
        finally:
            sys.setprofile(None)
        assert state.line_count == file_count
        return next(calls)

    assert count_calls(200) < 9 * count_calls(25)


@pytest.mark.parametrize("is_volatile", [True, False])
def test_journal_reader_reads_new_boot_from_start_when_clock_is_behind(create_harness, journal, is_volatile):
    journal.write_entry("from before the first start", priority=3)
    harness = create_harness(journald=True)
    journal.write_entry("before the reboot", priority=3)
    journal.reboot(is_volatile, clock_step_us=-(10**9))
    for message in ("disk failed", "queue stalled", "mount refused"):
        journal.write_entry(message, priority=3)
    harness.run_probe(), harness.run_probe()
    journal.write_entry("link lost", priority=3)
    harness.run_probe(), harness.run_probe()
    assert harness.error_count == (4 if is_volatile else 5)


def test_journal_reader_starts_in_current_boot_when_clock_is_behind(create_harness, journal):
    journal.write_entry("of the previous boot", priority=3)
    journal.reboot(clock_step_us=-(10**9))
    journal.write_entry("from before the first start", priority=3)
    harness = create_harness(journald=True)
    journal.write_entry("queue stalled", priority=3)
    harness.run_probe()
    assert harness.error_count == 1


def test_journal_reader_follows_each_machine_in_directory(create_harness, journal):
    remote = {"_MACHINE_ID": "e" * 32, "_BOOT_ID": "d" * 32}
    journal.write_entry("from before the first start", priority=3)
    harness = create_harness(journal_directory="remote")
    for _ in range(2):
        journal.write_entry("disk failed", priority=3, **remote)
        journal.write_entry("queue stalled", priority=3)
        harness.run_probe()
    assert harness.error_count == 4


def test_journal_reader_resumes_at_released_cursor(create_harness, journal):
    journal.write_entry("already read", priority=3)
    harness = create_harness(journald=True)
    with harness.store.write_transaction() as db:
        cursor = logs.CURSORS.get(db, "app")
        released = LogCursor(sources=cursor.sources, journal=cursor.boots[journal.boot_id].cursor)
        logs.CURSORS.put(db, "app", released)
    journal.write_entry("before the reboot", priority=3)
    journal.reboot(clock_step_us=-(10**9))
    journal.write_entry("after the reboot", priority=3)
    harness.run_probe(), harness.run_probe()
    assert harness.error_count == 2


def test_journal_reader_reads_user_unit(create_harness, journal):
    harness = create_harness(units="sync")
    journal.write_entry("upload failed", 3, "user@1000", _SYSTEMD_USER_UNIT="sync.service")
    harness.run_probe()
    assert harness.error_count == 1


def test_doctor_names_unit_without_entries(home, journal):
    journal.write_entry("started", program="nginx")
    home.config.write_text('[checks.web]\ntype = "log"\nunits = ["nginx", "ngnix"]\n')
    [result] = [result for result in run_diagnostics(home) if result.subject == "check web"]
    assert result.status is Status.WARN and "unit ngnix" in result.text

"""`ScorerCache` in the test process, and the real scoring process under `ScoringService`."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from scoring_harness import HOMEWORK_CONFIG, ScoringHarness

from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store import alerts, events, pause_state
from prefect_pulse.store.relevance import labels
from prefect_pulse.tasks.operations.status import get_status
from prefect_pulse.tasks.relevance import service
from prefect_pulse.tasks.relevance.service import MAIN_MODULE, ScoringService
from prefect_pulse.tasks.signals.ingest import enqueue_signals
from support.polling import wait_until


@pytest.fixture
def harness(configure):
    # A 24-hour window, which must survive serialization to the scoring process.
    return ScoringHarness(
        configure(f'[checks]\n{HOMEWORK_CONFIG}active_hours = {{ start = "0:00", end = "24:00" }}')
    )


@contextmanager
def run_service(harness, **options):
    scoring_service = ScoringService(harness.runtime, **options)
    scoring_service.start()
    try:
        yield scoring_service
    finally:
        scoring_service.stop()


def list_scoring_processes():
    alive = (item for item in psutil.Process().children() if item.status() != psutil.STATUS_ZOMBIE)
    return [item for item in alive if MAIN_MODULE in item.cmdline()]


def test_scorer_cache_trains_on_labels_and_rebuilds_corrupt_weights(harness):
    harness.process_files(*(f"/in/{kind}-{n}.txt" for n in range(4) for kind in ("essay", "junk")))
    for entry in harness.entries:
        harness.label_target(str(entry.id), "essay" in entry.signal.location)
    harness.score_pending()
    assert not harness.read_store(labels.list_stale_modules, ["homework"])

    def compute_scores():
        probes = [
            SignalEvent.from_file(f"/in/{kind}-9.txt", "created", 1000, 1e9) for kind in ("essay", "junk")
        ]
        return [item.value for item in harness.create_scorers().score_signals("homework", probes)]

    learned, weights = compute_scores(), harness.read_store(labels.get_weights, "homework")
    assert learned[0] >= 0.65 > learned[1]
    for corrupt in (b"", weights[:-20], b"\x80\x04 no weights"):
        harness.write_store(labels.put_weights, "homework", corrupt, 8)
        assert compute_scores() == pytest.approx(learned, abs=0.01)
        assert len(harness.read_store(labels.get_weights, "homework")) > len(corrupt)


def test_process_starts_only_for_unpaused_work_and_exits_when_idle(harness):
    tick = SignalEvent.from_tick(harness.now, 5)
    assert (
        not harness.write_store(enqueue_signals, harness.runtime.resolved, [tick], harness.now)
        and not harness.entries
    )
    harness.write_store(pause_state.request_change, "scoring", True, "a test", harness.now)
    harness.enqueue_files("/in/a.pdf")
    with run_service(harness, linger_s=0.2) as scoring_service:
        scoring_service._run_iteration()
        assert not list_scoring_processes() and harness.entries[0].score is None
        harness.write_store(pause_state.request_change, "scoring", False, "a test", harness.now)
        wait_until(lambda: harness.decisions and not scoring_service.is_scoring)
    assert not list_scoring_processes() and not harness.read_store(events.find_events, types=["scoring"])


def test_killed_process_loses_no_signal(harness):
    with run_service(harness):
        harness.enqueue_files(*(f"/in/{n}.pdf" for n in range(600)))
        wait_until(list_scoring_processes)[0].kill()
        wait_until(lambda: sum(item.event_count for item in harness.decisions) == 600)
    [crash] = harness.read_store(events.find_events, types=["scoring.crashed"])
    assert "signal 9" in crash.text and not list_scoring_processes()


def test_broken_torch_causes_backoff_alert_and_fallback_to_priors(harness, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch is missing')")
    monkeypatch.setenv(
        "PYTHONPATH", str(tmp_path), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
    )
    monkeypatch.setattr(service, "INITIAL_BACKOFF_S", 0.2)
    harness.process_files("/in/a.txt")
    harness.label_target("1", True)
    harness.enqueue_files("/in/a.pdf")
    with run_service(harness):
        [decision] = wait_until(lambda: harness.decisions, 90)
    crashes = harness.read_store(events.find_events, types=["scoring.crashed"])
    assert len(crashes) == 3 and (decision.decided_at - crashes[-1].time).total_seconds() >= 0.8
    [alert] = [item for item in harness.read_store(alerts.list_pending) if item.check == "pulse"]
    assert "libtorch is missing" in alert.summary
    assert alert.summary in get_status(harness.runtime, harness.now).iter_warnings()


def test_scoring_process_does_not_import_prefect():
    script = f"import sys, {MAIN_MODULE}; sys.exit('prefect' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

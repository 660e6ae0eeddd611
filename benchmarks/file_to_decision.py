"""Measure the time from a saved file to its decision, with the scoring process running and from a cold start.

The module has labels, so a cold start imports torch. The time of that import alone is printed for comparison.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmark_harness import PulseProcess, create_temporary_home, wait_until

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store import Store
from prefect_pulse.store.relevance import decisions
from prefect_pulse.tasks.relevance.feedback import label_event

IMPORT_TORCH_SCRIPT = "import os, torch; os._exit(0)"


def add_labels(store, directory, label_count):
    with store.write_transaction() as db:
        for index in range(label_count):
            useful = index % 4 == 0
            name = f"essay-{index}.pdf" if useful else f"photo-{index}.jpg"
            event = SignalEvent.from_file(f"{directory}/{name}", "created", 1000, time.time())
            label_event(db, "homework", event, useful, by="the benchmark", now=get_utc_now())


def measure_decision_latency(store, directory):
    def list_new_decisions():
        with store.read_transaction() as db:
            return decisions.list_decisions_after(db, last_id, 1)

    with store.read_transaction() as db:
        last_id = decisions.get_last_id(db)
    saved_at = get_utc_now()
    Path(directory, f"essay-{last_id}.pdf").write_bytes(b"x" * 1000)
    return (wait_until(list_new_decisions, 120)[0].decided_at - saved_at).total_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--labels", type=int, default=200)
    options = parser.parse_args()
    cold_times, warm_times, import_times = [], [], []
    with create_temporary_home() as home, tempfile.TemporaryDirectory() as directory:
        store = Store.open_and_migrate(home)
        add_labels(store, directory, options.labels)
        toml = f'[checks]\n[modules.homework]\nwatch_directories = "{directory}"\ncooldown = "1s"'
        with PulseProcess(home, toml) as pulse:
            for _ in range(options.rounds):
                wait_until(lambda: psutil.Process(pulse.process.pid).children() == [pulse.server], 180)
                start_time = time.monotonic()
                subprocess.run([sys.executable, "-c", IMPORT_TORCH_SCRIPT], check=True, capture_output=True)
                import_times.append(time.monotonic() - start_time)
                cold_times.append(measure_decision_latency(store, directory))
                for _ in range(5):
                    time.sleep(1.5)
                    warm_times.append(measure_decision_latency(store, directory))
    for name, times in (
        ("running", warm_times),
        ("cold start", cold_times),
        ("importing torch alone", import_times),
    ):
        print(f"{name}: median {statistics.median(times):.2f} s, max {max(times):.2f} s")
    print(f"cold start / import: {statistics.median(cold_times) / statistics.median(import_times):.1f}x")


if __name__ == "__main__":
    main()

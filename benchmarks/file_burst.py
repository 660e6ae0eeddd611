"""Measure the load on `pulse up` when an archive of 50,000 files is extracted into a watched directory."""

import argparse
import io
import itertools
import statistics
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
from benchmark_harness import FakeServer, PulseProcess, Response, create_temporary_home, wait_until

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.relevance.scores import TrainingExample
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store import Store
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.relevance import decisions, labels
from prefect_pulse.store.signals import queue

CHECK_COUNT, INTERVAL_S, IDLE_S = 10, 5, 20
MB = 1e6


def create_archive(archive, file_count):
    with tarfile.open(archive, "w") as tar:
        for index in range(file_count):
            member = tarfile.TarInfo(f"papers/{index // 2500}/{index // 50}/invoice-{index}.pdf")
            member.size = 4
            tar.addfile(member, io.BytesIO(b"%PDF"))


def add_labels(store, directory, label_count):
    """Store labels, so that the scoring process imports torch in a cold start when the files arrive."""
    with store.write_transaction() as db:
        for index in range(label_count):
            name = ("invoice", "flyer")[index % 2]
            signal = SignalEvent.from_file(f"{directory}/{name}-{index}.pdf", "created", 4, time.time())
            labels.add_label(
                db, "papers", TrainingExample(signal=signal, useful=name == "invoice"), None, get_utc_now()
            )


def measure_memory(pulse):
    """Return the resident bytes of `pulse up`, and of its children other than the Prefect server."""
    process, server = psutil.Process(pulse.process.pid), pulse.server
    try:
        return process.memory_info().rss, sum(
            child.memory_info().rss for child in process.children(recursive=True) if child != server
        )
    except psutil.NoSuchProcess:
        return process.memory_info().rss, 0


def format_probe_delays(arrivals, start_time, end_time):
    """Summarize by how much the gaps between a check's probes exceeded its interval."""
    gaps = (pair for times in arrivals.values() for pair in itertools.pairwise(times))
    delays = [
        max(second - first - INTERVAL_S, 0) for first, second in gaps if start_time < second <= end_time
    ]
    return f"median {statistics.median(delays):.3f} s, worst {max(delays):.3f} s, of {len(delays)} probes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--labels", type=int, default=200, help="with 0, scoring uses only the priors")
    options = parser.parse_args()
    file_count = options.files
    arrivals = {f"/{index}": [] for index in range(CHECK_COUNT)}

    def handle_request(request):
        arrivals[request.path].append(time.monotonic())
        return Response("")

    with (
        FakeServer(handle_request) as web_server,
        create_temporary_home() as home,
        tempfile.TemporaryDirectory() as work_directory,
    ):
        archive, directory = Path(work_directory, "papers.tar"), Path(work_directory, "watched")
        directory.mkdir()
        create_archive(archive, file_count)
        toml = (
            f'[modules.papers]\nwatch_directories = "{directory}"\nrelevant_extensions = ".pdf"\n'
            + "".join(
                f'[checks.c{path[1:]}]\ntype = "http"\n'
                f'url = "{web_server.url}{path}"\nevery = "{INTERVAL_S}s"\n'
                for path in arrivals
            )
        )
        with PulseProcess(home, toml) as pulse:
            store, ready_at = Store.open_and_migrate(home), time.monotonic()

            def sample_progress():
                samples.append(measure_memory(pulse))
                time.sleep(0.5)
                with store.read_transaction() as db:
                    has_waiting = queue.has_waiting(db, ["papers"])
                    return queue.get_last_id(db), has_waiting, decisions.get_last_id(db)

            time.sleep(IDLE_S)
            samples, start_time = [measure_memory(pulse)], time.monotonic()
            add_labels(store, directory, options.labels)
            with subprocess.Popen(["tar", "-xf", archive, "-C", directory]):
                wait_until(lambda: sample_progress()[0] >= file_count, 900, "every signal")
            stored_at = time.monotonic()
            wait_until(lambda: (progress := sample_progress())[2] and not progress[1], 900, "every score")
            end_time = time.monotonic()
            time.sleep(IDLE_S)
            with store.read_transaction() as db:
                signal_count = queue.get_last_id(db)
                request_count = next(
                    index for index in itertools.count() if not diagnosis_requests.get_request(db, index + 1)
                )
                decision_count, has_burst = decisions.get_last_id(db), bool(queue.get_burst(db, "papers"))
            store.close()

    idle, peak = samples[0][0], max(rss for rss, _ in samples)
    print(
        f"{file_count:,} files: {signal_count:,} signals, "
        f"stored in {stored_at - start_time:.0f} s, scored in {end_time - start_time:.0f} s"
    )
    print(f"pulse up: {idle / MB:.0f} MB before, {peak / MB:.0f} MB at most ({peak / idle:.2f} times)")
    print(f"the scoring flow: {max(children for _, children in samples) / MB:.0f} MB at most")
    print(
        f"decisions: {decision_count}, and {int(has_burst)} more after the cooldown; "
        f"diagnosis requests so far: {request_count}"
    )
    print(f"probe delay before: {format_probe_delays(arrivals, ready_at, start_time)}")
    print(f"probe delay during: {format_probe_delays(arrivals, start_time, end_time)}")


if __name__ == "__main__":
    main()

"""Compare the read throughput of a log check with Drain3, and measure its memory growth.

    python benchmarks/logs.py speed [DIRECTORY]   # generated logs, and each *.log in DIRECTORY
    python benchmarks/logs.py memory
    python benchmarks/logs.py rotation            # CPU time when 250 to 2,000 files rotate together

Drain3 pins a cachetools version that conflicts with Prefect's, but works with the newer one:

    pip install --no-deps drain3 jsonpickle
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

from log_generator import (
    FORMATS,
    generate_log_lines,
    generate_stack_traces,
    generate_unique_errors,
    vary_sample,
)

from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import Store
from prefect_pulse.tasks.checks.types.log import LogCheck, ProbeContext


class MonitoredLog:
    """A log check on an initially empty file, with its own database."""

    def __init__(self, directory, pattern="app.log"):
        self.home, self.file = Home(Path(directory)), Path(directory, "app.log")
        self.store, self.check = Store.open_and_migrate(self.home), LogCheck(path=(Path(directory, pattern),))
        self.saved_state = {}
        self.file.touch()
        self.read_to_end()

    def append_lines(self, lines):
        with self.file.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def read_to_end(self):
        while True:
            context = ProbeContext("app", get_utc_now(), self.home, self.store, saved_state=self.saved_state)
            if not self.check.run_probe(context).data["behind_bytes"]:
                return


def measure_cpu_seconds(function):
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def run_drain3(file):
    from drain3 import TemplateMiner
    from drain3.template_miner_config import TemplateMinerConfig

    miner = TemplateMiner(config=TemplateMinerConfig())  # with no masking, which is its fastest
    with file.open() as lines:
        for line in lines:
            miner.add_log_message(line.rstrip())


def measure_speed(directory, line_count):
    logs = {name: generate_log_lines(name) for name in FORMATS}
    logs |= {f"{name}-outage": generate_log_lines(name, error_share=0.5) for name in FORMATS}
    logs["stack-traces"] = generate_stack_traces()
    for file in sorted(directory.glob("*.log")) if directory else ():
        logs[file.name] = vary_sample(file.read_text(errors="replace").splitlines())
    print(f"{'lines per CPU-second':20}{'Pulse':>12}{'Drain3':>12}{'ratio':>8}")
    for name, content in logs.items():
        with tempfile.TemporaryDirectory() as home_directory:
            log = MonitoredLog(home_directory)
            log.append_lines(islice(content, line_count))
            pulse_s = measure_cpu_seconds(log.read_to_end)
            drain3_s = measure_cpu_seconds(lambda log=log: run_drain3(log.file))
        print(
            f"{name:20}{line_count / pulse_s:12,.0f}{line_count / drain3_s:12,.0f}{drain3_s / pulse_s:8.1f}"
        )


def measure_peak_megabytes(size, unit):
    with tempfile.TemporaryDirectory() as home_directory:
        log = MonitoredLog(home_directory)
        if unit == "patterns":
            log.append_lines(islice(generate_unique_errors(), size))
        else:
            lines = list(islice(generate_log_lines("text"), 10_000))
            while log.file.stat().st_size < size * 10**6:
                log.append_lines(lines)
        log.read_to_end()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_memory(megabytes, pattern_count):
    for size, unit in (
        (megabytes // 100, "MB"),
        (megabytes, "MB"),
        (pattern_count // 10, "patterns"),
        (pattern_count, "patterns"),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            peak_mb = executor.submit(measure_peak_megabytes, size, unit).result()
            print(f"{size:>9,} {unit:8} peak {peak_mb:.0f} MB")


def measure_rotation_seconds(file_count):
    """Return the CPU time to read one unread error from each of `file_count` files that were just rotated."""
    with tempfile.TemporaryDirectory() as home_directory:
        files = [Path(home_directory, f"site-{index}.log") for index in range(file_count)]
        for file in files:
            file.write_text(f"INFO {file.name} started\n")
        log = MonitoredLog(home_directory, "*.log")
        for file in files:
            with file.open("a") as stream:
                stream.write("ERROR queue stalled\nINFO stopping\n")
            file.rename(f"{file}.1")
            file.write_text("INFO reopened\n")
        return measure_cpu_seconds(log.read_to_end)


def measure_rotation():
    seconds = {
        file_count: min(measure_rotation_seconds(file_count) for _ in range(3))
        for file_count in (250, 500, 1000, 2000)
    }
    for file_count, cpu_s in seconds.items():
        print(f"{file_count:>5,} files {cpu_s:6.2f} CPU-seconds {cpu_s / seconds[250]:5.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["speed", "memory", "rotation"])
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--lines", type=int, default=200_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--kinds", type=int, default=100_000, help="number of distinct log patterns")
    options = parser.parse_args()
    if options.benchmark == "speed":
        measure_speed(options.directory, options.lines)
    elif options.benchmark == "rotation":
        measure_rotation()
    else:
        measure_memory(options.megabytes, options.kinds)

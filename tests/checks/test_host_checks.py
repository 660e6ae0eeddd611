import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections import deque

import psutil
import pytest

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import SECOND
from prefect_pulse.tasks.checks.cgroup import MemoryUsage, read_cgroup_memory
from prefect_pulse.tasks.checks.types import memory
from prefect_pulse.tasks.checks.types.cpu import CpuSample
from prefect_pulse.tasks.checks.types.memory import parse_reclaimable_arc
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401
from support.polling import wait_until


@pytest.fixture
def start_process():
    started = []

    def start_process(marker):
        code = "import time; print(flush=True); time.sleep(120)"
        started.append(subprocess.Popen([sys.executable, "-IS", "-c", code, marker], stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield start_process
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def marker():
    return uuid.uuid4().hex


def test_memory_fails_below_five_percent():
    assert build_check("memory").evaluate_memory(5 * 10**8, 10**10).status == "ok"
    reading = build_check("memory").evaluate_memory(4 * 10**8, 10**10)
    assert (reading.status, reading.cause) == ("error", "low memory")
    assert reading.message == "4.0% of memory is available, 400.0 MB of 10.0 GB (error under 5%)"


def test_memory_probes_local_host(probe):
    assert build_check("memory", error_below=0, warn_below="100%").run_probe(probe).status == "warn"
    assert "warn_below must not be below error_below" in get_config_error("memory", warn_below=2)


@pytest.mark.parametrize(
    ("limit", "usage", "prefix"),
    [
        ("memory.max", "memory.current", ""),
        ("memory/memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_memory_uses_cgroup_limit_in_container(probe, tmp_path, monkeypatch, limit, usage, prefix):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    (limit := tmp_path / limit).parent.mkdir(exist_ok=True)
    limit.write_text("100000000\n")
    limit.with_name(usage).write_text("99000000\n")
    limit.with_name("memory.stat").write_text(f"{prefix}active_file 1000000\n{prefix}inactive_file 2000000\n")
    reading = build_check("memory").run_probe(probe)
    assert reading.message.startswith(
        "4.0% of the container's memory is available, 4.0 MB of 100.0 MB (error"
    )
    assert (reading.status, reading.data["gb_total"]) == ("error", 0.1)

    for no_limit in ("max\n", "9223372036854771712\n"):
        limit.write_text(no_limit)
        assert (
            "container"
            not in build_check("memory").evaluate_memory(1, 10**10, read_cgroup_memory(tmp_path)).message
        )


def test_memory_fails_in_container_when_host_is_low():
    reading = build_check("memory").evaluate_memory(10**8, 10**10, MemoryUsage(9 * 10**8, 10**9))
    assert reading.message == "1.0% of the host's memory is available, 100.0 MB of 10.0 GB (error under 5%)"


def test_zfs_arc_above_minimum_counts_as_available():
    assert parse_reclaimable_arc("13 1 0x01 147 39984 1 2\nname type data\nc_min 4 100\nsize 4 900\n") == 800


def test_cpu_spike_is_averaged_over_window_on_reprobe(now):
    check, samples = build_check("cpu"), deque([CpuSample(now, 0, 0, 0)])
    assert check.evaluate_samples(samples, CpuSample(now + 60 * SECOND, 60, 54, 0)).data["percent_used"] == 10
    assert check.evaluate_samples(samples, CpuSample(now + 70 * SECOND, 70, 54, 0)).status == "ok"
    reading = check.evaluate_samples(samples, CpuSample(now + 120 * SECOND, 120, 54, 0))
    assert reading.message.startswith("the CPU was 100% busy over 1 min (error over 95%)")


def test_cpu_excludes_iowait(now):
    reading = build_check("cpu").evaluate_samples(
        deque([CpuSample(now, 0, 0, 0)]), CpuSample(now + 60 * SECOND, 60, 0, 45)
    )
    assert (reading.data["percent_used"], reading.data["percent_iowait"]) == (25, 75)


def test_cpu_first_probe_takes_baseline_sample(probe):
    assert 0 <= build_check("cpu", timeout="200ms").run_probe(probe).data["percent_used"] <= 100


def test_zombie_process_is_not_running(probe, start_process, marker):
    check, process = build_check("process", matches=marker), start_process(marker)
    assert check.run_probe(probe).data["pids"] == check.run_probe(probe).data["pids"] == [process.pid]
    process.kill()
    wait_until(lambda: psutil.Process(process.pid).status() == "zombie")
    reading = check.run_probe(probe)
    assert (reading.status, reading.cause) == ("critical", "not running")
    start_process(marker)
    assert check.run_probe(probe).status == "ok"


def test_stopped_process_is_not_running(probe, start_process, marker):
    os.kill(start_process(marker).pid, signal.SIGSTOP)
    assert wait_until(lambda: build_check("process", matches=marker).run_probe(probe).cause) == "not running"


def test_process_matches_long_name_case_insensitively(probe, marker):
    (probe.home.path / f"Daemon-{marker}").symlink_to(shutil.which("sh"))
    with subprocess.Popen([probe.home.path / f"Daemon-{marker}"], stdin=subprocess.PIPE):
        assert (
            wait_until(lambda: build_check("process", name=f"daemon-{marker}").run_probe(probe).data["count"])
            == 1
        )
        assert (
            build_check("process", name=f"daemon-{marker}", user="someone-else").run_probe(probe).status
            == "critical"
        )


def test_process_count_limits(probe, start_process, marker):
    assert build_check("process", matches=marker, max=0).run_probe(probe).status == "ok"
    start_process(marker), start_process(marker)
    assert (
        build_check("process", matches=marker, min=3)
        .run_probe(probe)
        .message.endswith("2 running, expected at least 3")
    )
    assert build_check("process", matches=marker, max=1).run_probe(probe).cause == "too many"


def test_process_is_selected_by_pidfile(probe, start_process, marker):
    check = build_check("process", pidfile="app.pid")
    assert check.run_probe(probe).status == "critical"
    for content, status in (
        (f"{start_process(marker).pid}\r\n", "ok"),
        ("", "critical"),
        ("9" * 30, "critical"),
    ):
        (probe.home.path / "app.pid").write_text(content)
        assert check.run_probe(probe).status == status


def test_process_check_requires_valid_selector():
    assert "name, matches or pidfile" in get_config_error("process")
    assert "checks.it.matches: '(' is not a regular expression" in get_config_error("process", matches="(")


def test_top_processes_omits_arguments(probe, start_process, marker):
    start_process(marker)
    report = build_check("memory").inspect_target(probe, "")
    assert "By memory:" in report and "pid " in report and marker not in report
    with pytest.raises(PulseError):
        build_check("cpu").inspect_target(probe, "1")


def test_unreadable_cgroup_usage_is_error(tmp_path):
    (tmp_path / "memory.max").write_text("100000000\n")
    with pytest.raises(PulseError, match="failed to read the container's memory"):
        read_cgroup_memory(tmp_path)


def test_cpu_without_elapsed_time_is_unknown(now):
    samples = deque([CpuSample(now, 0, 0, 0)])
    assert build_check("cpu").evaluate_samples(samples, CpuSample(now + SECOND, 0, 0, 0)).status == "unknown"


def test_process_reports_memory_cpu_and_start_time(probe):
    (probe.home.path / "app.pid").write_text(str(os.getpid()))
    check = build_check("process", pidfile="app.pid")
    assert "cpu_percent" not in check.run_probe(probe).metrics
    cpu_deadline = time.process_time() + 0.1
    while time.process_time() < cpu_deadline:
        pass
    reading = check.run_probe(probe)
    assert 0 < reading.metrics["cpu_percent"] < 200
    assert reading.metrics["start_timestamp"] == psutil.Process().create_time()
    assert reading.metrics["memory_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)
    assert (
        reading.metrics["memory_bytes"]
        < reading.data["limits"]["memory_bytes"]
        <= psutil.virtual_memory().total
    )


def test_max_memory_applies_to_all_matching_processes(probe, start_process, marker):
    limit = int(1.5 * psutil.Process(start_process(marker).pid).memory_info().rss)
    check = build_check("process", matches=marker, max_memory=limit)
    assert check.run_probe(probe).status == "ok"
    start_process(marker)
    reading = check.run_probe(probe)
    assert (reading.status, reading.cause) == ("error", "too much memory")
    assert reading.data["limits"] == {"memory_bytes": limit}


def test_process_maximum_is_unknown_if_processes_are_unreadable(probe, marker, monkeypatch):
    def deny_access(process):
        raise psutil.AccessDenied(process.pid)

    check = build_check("process", matches=marker, max=0)
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "cmdline", deny_access)
        assert check.run_probe(probe).cause == "no permission"
    monkeypatch.setattr(psutil, "pids", lambda: [os.getpid()])
    assert check.run_probe(probe).cause == "hidden processes"
    (probe.home.path / "app.pid").write_text("pid=1")
    with pytest.raises(PulseError, match="does not start with a process id"):
        build_check("process", pidfile="app.pid", max=0).run_probe(probe)

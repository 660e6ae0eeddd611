import os
import time

import pytest

from prefect_pulse.utils.child_process import ChildProcess
from prefect_pulse.utils.process_supervisor import ProcessSupervisor, compute_restart_delay
from support.polling import wait_until


def spawn_stdin_reader():
    """Start a Python console, which blocks on stdin and executes each line."""
    return ChildProcess("code", env=os.environ)


def test_restart_delay_starts_at_zero_and_is_capped():
    assert [compute_restart_delay(count) for count in (0, 1, 2, 3, 6, 1000)] == [0, 1, 3, 7, 60, 60]


def test_supervisor_detects_hang_and_exit_and_delays_second_restart():
    supervisor = ProcessSupervisor(spawn_stdin_reader, lambda count: count * 100)
    supervisor.start()
    assert supervisor.detect_failure(lambda: True, hang_timeout_s=0) == ""
    assert supervisor.detect_failure(lambda: False, hang_timeout_s=100) == ""
    assert supervisor.detect_failure(lambda: False, hang_timeout_s=0) == "hung"
    process = supervisor.process
    supervisor.record_failure()
    assert process.exit_code is not None and supervisor.is_start_due

    supervisor.start()
    supervisor.process.send_line("raise SystemExit(1)")
    assert wait_until(lambda: supervisor.detect_failure(lambda: True, 100)).startswith("exited with 1")
    supervisor.record_failure()
    assert supervisor.failure_count == 2 and not supervisor.is_start_due


@pytest.mark.parametrize(("stable_uptime_s", "expected_count"), [(0, 1), (100, 3)])
def test_supervisor_resets_failure_count_after_stable_uptime(stable_uptime_s, expected_count):
    supervisor = ProcessSupervisor(spawn_stdin_reader, stable_uptime_s=stable_uptime_s)
    for _ in range(3):
        supervisor.start()
        time.sleep(0.001)
        supervisor.record_response()
        supervisor.record_failure()
    assert supervisor.failure_count == expected_count


def test_log_file_exists_after_child_without_output(tmp_path):
    log_file = tmp_path / "child.log"
    child = ChildProcess("keyword", env=os.environ, log_file=log_file)
    child.stop()
    assert child.exit_code == 0 and log_file.read_text() == ""

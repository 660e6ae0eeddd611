import json
import signal
import subprocess
import sys

import pytest

from fakes.anthropic import FakeAnthropic
from prefect_pulse import BrainTask, CheckType, PulseBrain, PulseCheck
from support.polling import find_free_port, wait_until

SCRIPT = """
import json, time
from prefect_pulse import BrainTask, CheckType, PulseBrain, PulseCheck

pb = PulseBrain(pulse_interval=0.2)
pb.add_pulse_check(PulseCheck("my-server", lambda: {"status": "error", "message": "Server down"}))
pb.add_brain_task(BrainTask(
    name="server-medic",
    check_type=CheckType.CONDITIONAL,
    prompt_template="Server is down! {message} {missing}",
    condition_func=lambda data: data.get("status") == "error",
))
pb.start()
"""


@pytest.fixture
def llm(home):
    with FakeAnthropic() as llm:
        brain = f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"'
        home.config.write_text(f"[server]\nport = {find_free_port()}\n[checks]\n{brain}")
        yield llm


def test_program_adds_check_and_task_and_reads_status(home, llm):
    ending = """
input()
pb.add_pulse_check(PulseCheck("late", lambda: {"status": "ok"}))
while "late" not in pb.get_status()["checks"]:
    time.sleep(0.1)
pb.stop()
print(json.dumps(pb.get_status()))
"""
    command, pipe = [sys.executable, "-c", SCRIPT + ending], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=home.path) as script:
        assert any("my-server is failing" in line for line in script.stdout)
        print(file=script.stdin, flush=True)
        status = json.loads(script.stdout.read().splitlines()[-1])
    assert (status["running"], status["brain_invocations"], len(status["incidents"])) == (False, 1, 1)
    assert "Server is down! Server down (missing: not available)" in json.dumps(llm.calls[0])


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_script_keeps_monitoring_after_its_end_until_sigterm(home, llm, ending):
    command = [sys.executable, "-c", SCRIPT + ending]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=home.path) as script:
        try:
            wait_until(lambda: llm.calls, 90)
            assert script.poll() is None
        finally:
            script.send_signal(signal.SIGTERM)
        assert script.wait(60) == 0


def test_script_that_raises_stops_monitoring(home, llm):
    script = subprocess.run([sys.executable, "-c", SCRIPT + "1 / 0"], capture_output=True, timeout=90)
    assert script.returncode == 1 and b"ZeroDivisionError" in script.stderr


def test_python_file_defines_checks_and_tasks(configure, home):
    (home.path / "mine.py").write_text("""
from prefect_pulse import BrainTask, CheckType, PulseCheck
CUSTOM_PULSE_CHECKS = [PulseCheck("queue", lambda: {"status": "ok"}, interval_seconds=5)]
CUSTOM_BRAIN_TASKS = [BrainTask("ask", CheckType.CONDITIONAL, "?", condition_func=lambda data: True)]
""")
    resolved = configure('python = "mine.py"\n[checks]').resolved
    assert (resolved.checks["queue"].every.seconds, list(resolved.conditional_tasks)) == (5, ["ask"])


def test_add_check_does_not_rerun_python_file(home):
    home.config.write_text('python = "mine.py"\n[checks]')
    (home.path / "mine.py").write_text("with open(__file__ + '.runs', 'a') as runs: runs.write('.')")
    pulse = PulseBrain(home=home.path)
    for name in "ab":
        pulse.add_pulse_check(PulseCheck(name, lambda: {"status": "ok"}))
        assert name in pulse.get_status()["pulse_checks"]
    assert (home.path / "mine.py.runs").read_text() == "."


def test_invalid_arguments_raise_immediately(home):
    with pytest.raises(TypeError, match="not an agent object"):
        PulseBrain(object())
    with pytest.raises(ValueError, match=r"'a'.*every"):
        PulseBrain().add_pulse_check(PulseCheck("a", dict, interval_seconds=0))
    with pytest.raises(ValueError, match="condition_func"):
        PulseBrain().add_brain_task(BrainTask("t", CheckType.CONDITIONAL, "?"))

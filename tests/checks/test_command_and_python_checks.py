import asyncio
import sys
import uuid

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.checks.nagios import parse_plugin_output
from prefect_pulse.utils.commands import run_command
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401
from support.polling import wait_until


def probe_script(probe, script, **keys):
    return build_check("command", command=["sh", "-c", script], **keys).run_probe(probe)


def probe_function(probe, function, **keys):
    return build_check("python", function=function, **keys).run_probe(probe)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("code", "status"), [*enumerate(["ok", "warn", "critical", "unknown", "unknown"])])
def test_command_maps_nagios_exit_codes(probe, code, status):
    reading = probe_script(probe, f"echo 'LOAD is 5.2 | load1=5.2;4;8;0'; exit {code}")
    assert (reading.status, reading.metrics) == (status, {"load1": 5.2})
    assert reading.data == {"load1": 5.2, "exit_code": code}
    assert "LOAD is 5.2" in reading.message and "load1" not in reading.message


def test_non_nagios_command_fails_on_nonzero_exit(probe):
    assert [probe_script(probe, f"exit {code}", nagios=False).status for code in (0, 1, 23)] == [
        "ok",
        "error",
        "error",
    ]


def test_command_cause_ignores_amounts_but_keeps_codes(probe):
    lines = ("HTTP 502 after 1.2 s", "HTTP 502 after 31 s", "HTTP 404 after 1.2 s")
    first, second, third = (probe_script(probe, f"echo {line}; exit 2").cause for line in lines)
    assert first == second != third


def test_command_failure_reports_stderr_and_signal(probe):
    assert (
        probe_script(probe, "echo oops >&2; exit 2").message == "sh ended with exit 2, expected exit 0\noops"
    )
    assert probe_script(probe, "kill -9 $$").cause == "signal 9"


def test_command_string_is_split_without_shell(probe):
    reading = build_check("command", command="echo 'a  >  b' $HOME `id` *").run_probe(probe)
    assert reading.message == "a  >  b $HOME `id` *"
    assert "'|' needs a shell" in get_config_error("command", command="dmesg | tail")
    assert "no closing quotation" in get_config_error("command", command="echo 'a")
    assert "a program and its arguments" in get_config_error("command", command=[])


def test_command_runs_in_home_and_hints_at_start_errors(probe):
    check, script = (
        build_check("command", command="./mine", environment={"PW": "swordfish"}),
        probe.home.path / "mine",
    )
    assert "install it" in check.run_probe(probe).message
    script.write_text("#!/bin/sh\necho $PW in $(pwd)")
    assert (check.run_probe(probe).status, "chmod +x" in check.run_probe(probe).message) == ("unknown", True)
    script.chmod(0o700)
    assert check.run_probe(probe).message == f"*** in {probe.home.path}"


@pytest.mark.parametrize(
    ("script_end", "timeout", "cause"),
    [("wait", 1, "timeout"), ("exec >&- 2>&-; wait", 1, "timeout"), ("", 60, "")],
)
def test_command_child_processes_are_killed(probe, script_end, timeout, cause):
    assert probe_script(probe, f"sleep 100 & echo $! > child; {script_end}", timeout=timeout).cause == cause
    assert wait_until(lambda: has_exited(int((probe.home.path / "child").read_text())))


def test_run_command_removes_word_split_by_byte_limit(tmp_path):
    assert (
        run_command(["echo", "failed: db://app:hunter2@db"], tmp_path, 60, max_bytes=22).stdout == "failed: "
    )


def test_run_command_bounds_output_without_blocking_process(tmp_path):
    result = run_command(["sh", "-c", "yes | head -c 3000000; exit 1"], tmp_path, 60, max_bytes=100)
    assert (result.exit_code, len(result.stdout), result.is_truncated) == (1, 100, True)
    assert run_command(["yes"], tmp_path, 0.2).exit_code is None


def test_parse_plugin_output_reads_multiline_perfdata():
    output = "DISK OK | /=2643MB;5948;5958;0;5968\r\n/ 15272 MB\r\n/boot 68 MB | /boot=68MB;88\r\n"
    output += "'it''s hot'=1,5C x=U"
    values = {"/": 2643, "/boot": 68, "it's hot": 1.5}
    assert parse_plugin_output(output) == ("DISK OK\n/ 15272 MB\n/boot 68 MB", values)
    assert parse_plugin_output("name | state\nweb | up") == ("name | state\nweb | up", {})


@given(
    st.dictionaries(
        st.text("ab /_'", min_size=1, max_size=9), st.floats(allow_nan=False, allow_infinity=False)
    )
)
def test_perfdata_round_trips(values):
    data = " ".join(
        "'{}'={}ms;1:2;;".format(label.replace("'", "''"), value) for label, value in values.items()
    )
    assert parse_plugin_output(f"OK | {data}") == ("OK", values)


@pytest.mark.parametrize(("raw_status", "status"), [("OK", "ok"), (" Warning", "warn"), ("error", "error")])
def test_python_check_returns_status_and_data(probe, raw_status, status):
    reading = probe_function(
        probe, lambda: {"status": raw_status, "unhealthy_count": 2, "token": "abc", "up": True}
    )
    assert (reading.status, reading.metrics) == (status, {"unhealthy_count": 2})
    assert reading.message == "unhealthy_count=2, token=***, up=True"


@pytest.mark.parametrize("result", [None, True, "ok", {"status": "fine"}, {"message": "hi"}])
def test_python_check_reports_invalid_result_as_unknown(probe, result):
    reading = probe_function(probe, lambda: result)
    assert reading.status == "unknown" and repr(result) in reading.message


def test_python_check_keeps_status_with_unserializable_data(probe):
    circular = []
    circular.append(circular)
    for value in (
        object(),
        float("nan"),
        b"\xff",
        "x" * 1_000_000,
        {(1, 2): {3}},
        circular,
        10**400,
        "\udcff",
    ):
        reading = probe_function(probe, lambda value=value: {"status": "error", "message": "down", 7: value})
        assert (reading.status, reading.message) == ("error", "down")
        assert len(reading.model_dump_json()) < 1000


def test_python_check_is_unknown_on_exception_or_exit(probe):
    assert "ZeroDivisionError: division by zero (test_" in probe_function(probe, lambda: 1 / 0).message
    assert probe_function(probe, lambda: sys.exit(3)).status == "unknown"


def test_python_check_awaits_and_cancels_async_function(probe):
    assert probe_function(probe, lambda: asyncio.sleep(0, {"status": "ok"})).status == "ok"
    reading = probe_function(probe, lambda: asyncio.sleep(60), timeout="50ms")
    assert reading.status == "unknown" and "did not finish within 0.05 s" in reading.message


def test_python_check_imports_function_from_home(probe, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    module = f"mine_{uuid.uuid4().hex}"
    assert "can't be loaded: ModuleNotFoundError" in probe_function(probe, f"{module}:run").message
    (probe.home.path / f"{module}.py").write_text("def run(): return {'status': 'ok', 'message': 'hi'}")
    assert (
        probe_function(probe, f"{module}:run").message
        == probe_function(probe, f"{module}.py:run").message
        == "hi"
    )
    assert "has no attribute 'walk'" in probe_function(probe, f"{module}:walk").message
    assert "does not name a function" in get_config_error("python", function="mine.run")


@pytest.mark.parametrize("script", ["1 / 0", "print('connecting'); 1 / 0"])
def test_crashed_command_is_unknown(probe, script):
    reading = build_check("command", command=[sys.executable, "-Ic", script]).run_probe(probe)
    assert (reading.status, reading.cause) == ("unknown", "exit 1: ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo 'cat: no such file' >&2", "unknown"),
        ("echo started; printf 'Error: x\\n    at run (/app/a.js:1:7)\\n' >&2", "unknown"),
        ("echo 'LOAD WARNING'; echo 'deprecated option' >&2", "warn"),
        ("true", "warn"),
    ],
)
def test_command_exit_1_is_warning_unless_output_shows_crash(probe, script, status):
    assert probe_script(probe, f"{script}; exit 1").status == status
